//! A built Worker in Cloudflare's own runtime.

use std::{
    path::PathBuf,
    process::{Command, Stdio},
};

use tempfile::TempDir;

use crate::{Process, free_port, repository};

/// `workerd`, with its Durable Objects on disk.
#[derive(Debug)]
pub struct Workerd {
    /// Where it listens.
    pub url: String,
    process: Process,
    port: u16,
    command: Command,
    directory: TempDir,
}

impl Workerd {
    /// Serves the Worker that tests/build-workers.sh built in `package`. Each of `objects` is a
    /// binding's name and its class, and each of `variables` a name and its text.
    pub fn start(package: &str, objects: &[(&str, &str)], variables: &[(&str, &str)]) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        for file in ["index.js", "index_bg.wasm"] {
            let built = repository().join(package).join("build").join(file);
            let copied = std::fs::copy(&built, directory.path().join(file));
            copied.unwrap_or_else(|error| panic!("{built:?}: {error}; run tests/run.sh"));
        }
        std::fs::write(
            directory.path().join("entry.js"),
            include_str!("../worker/count-storage.js"),
        )
        .unwrap();
        std::fs::create_dir(directory.path().join("objects")).unwrap();
        let each = |pairs: &[(&str, &str)], line: fn(&str, &str) -> String| {
            pairs.iter().map(|(name, value)| line(name, value) + ",").collect::<String>()
        };
        let classes = each(objects, |_, class| {
            format!(r#"(className = "{class}", uniqueKey = "{class}", enableSql = true)"#)
        });
        let bindings =
            each(objects, |name, class| {
                format!(r#"(name = "{name}", durableObjectNamespace = "{class}")"#)
            }) + &each(variables, |name, text| format!(r#"(name = "{name}", text = "{text}")"#));
        let config = format!(
            r#"using Workerd = import "/workerd/workerd.capnp";
            const config :Workerd.Config = (
              services = [
                (name = "main", worker = (
                  modules = [
                    (name = "entry.js", esModule = embed "entry.js"),
                    (name = "index.js", esModule = embed "index.js"),
                    (name = "index_bg.wasm", wasm = embed "index_bg.wasm"),
                  ],
                  compatibilityDate = "2026-08-01",
                  durableObjectNamespaces = [{classes}],
                  durableObjectStorage = (localDisk = "disk"),
                  bindings = [{bindings}],
                )),
                (name = "disk", disk = (path = "objects", writable = true)),
                (name = "internet", network = (allow = ["local"])),
              ],
              sockets = [(name = "http", address = "127.0.0.1:{port}", http = (), service = "main")],
            );"#
        );
        std::fs::write(directory.path().join("config.capnp"), config).unwrap();
        let mut command = Command::new(program());
        command.args(["serve", "config.capnp"]).current_dir(&directory).stdout(Stdio::null());
        let process = Process::listening(&mut command, port);
        Self { url: format!("http://127.0.0.1:{port}"), process, port, command, directory }
    }

    /// `kill -9`, and a new start on the same storage.
    pub fn crash_and_restart(&mut self) {
        self.process.kill();
        self.process = Process::listening(&mut self.command, self.port);
    }

    /// The SQLite file of each object of `class`.
    pub fn databases(&self, class: &str) -> Vec<PathBuf> {
        let files = std::fs::read_dir(self.directory.path().join("objects").join(class))
            .into_iter()
            .flatten();
        let is_object = |path: &PathBuf| {
            path.extension().is_some_and(|end| end == "sqlite")
                && !path.ends_with("metadata.sqlite")
        };
        files.map(|file| file.unwrap().path()).filter(is_object).collect()
    }
}

/// The program itself rather than npm's wrapper, so that killing it kills the runtime.
fn program() -> String {
    let mut node = Command::new("node");
    let found = node
        .args(["-p", "require('workerd').default"])
        .current_dir(repository().join("tests/node"))
        .output();
    let path =
        found.ok().filter(|found| found.status.success()).expect("no workerd; run tests/run.sh");
    String::from_utf8(path.stdout).unwrap().trim().to_owned()
}
