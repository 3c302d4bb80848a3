//! PostgreSQL, and PgBouncer in front of it.

use std::{
    fs,
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::PathBuf,
    process::{Command, Stdio},
};

use tempfile::TempDir;

use crate::{Process, free_port, wait_until};

const PASSWORD: &str = "s3cret";
const NOBODY: u32 = 65_534;

/// A server's folder. Both servers refuse to run as root, so root lends it to `nobody`.
#[derive(Debug)]
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        if directory.path().metadata().unwrap().uid() == 0 {
            std::os::unix::fs::chown(&directory, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        Self(directory)
    }

    fn write(&self, file: &str, text: &str) {
        let (path, owner) = (self.0.path().join(file), self.0.path().metadata().unwrap().uid());
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        std::os::unix::fs::chown(path, Some(owner), None).unwrap();
    }

    /// Runs `program` in the folder, as its owner. Debian keeps these programs off the `PATH`.
    fn command(&self, program: &str) -> Command {
        let releases = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let places = releases.map(|release| release.path().join("bin")).chain(["/usr/sbin".into()]);
        let path = places.map(|place| place.join(program)).find(|path| path.exists());
        let mut command = Command::new(path.unwrap_or_else(|| PathBuf::from(program)));
        let owner = self.0.path().metadata().unwrap();
        if owner.uid() == NOBODY {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&self.0);
        command
    }
}

/// The URL of the superuser's database at a loopback port.
fn url_at(port: u16) -> String {
    format!("postgres://postgres:{PASSWORD}@127.0.0.1:{port}/postgres")
}

/// One server, with the default settings for durability.
#[derive(Debug)]
pub struct Postgres {
    /// Where it listens.
    pub port: u16,
    process: Process,
    home: Home,
}

impl Postgres {
    /// A server with an empty database.
    pub fn start() -> Self {
        let (home, port) = (Home::new(), free_port());
        home.write("password", PASSWORD);
        let mut initdb = home.command("initdb");
        initdb.args(
            "-D data -U postgres --pwfile password -A scram-sha-256 --no-sync --no-locale"
                .split(' '),
        );
        let made = initdb.output().expect("cannot start initdb; run tests/run.sh");
        assert!(made.status.success(), "{made:?}");
        let server = Self { port, process: Self::launch(&home, port), home };
        server.wait_until_ready();
        server
    }

    /// Starts a standby, for which every commit on this server then waits.
    pub fn synchronous_standby(&self) -> Self {
        let (home, port) = (Home::new(), free_port());
        let mut backup = home.command("pg_basebackup");
        backup.args(["-D", "data", "-R", "--checkpoint=fast", "--no-sync", "-d", &self.url()]);
        let made = backup.output().unwrap();
        assert!(made.status.success(), "{made:?}");
        let standby = Self { port, process: Self::launch(&home, port), home };
        standby.wait_until_ready();
        self.run("ALTER SYSTEM SET synchronous_standby_names = '*'");
        self.run("SELECT pg_reload_conf()");
        let state = || self.run("SELECT sync_state FROM pg_stat_replication");
        wait_until("the standby is synchronous", || state() == "sync");
        standby
    }

    /// The process ID of the postmaster, which accepts connections.
    pub fn postmaster(&self) -> u32 {
        self.process.id()
    }

    fn launch(home: &Home, port: u16) -> Process {
        let mut command = home.command("postgres");
        command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]);
        // A backend that is terminated while it waits for a standby prints a prompt.
        Process::listening(command.stdout(Stdio::null()).stderr(Stdio::null()), port)
    }

    fn wait_until_ready(&self) {
        wait_until("Postgres takes queries", || self.try_run("SELECT 1").is_ok());
    }

    /// Stops at once, without writing anything out, so that the next start is a crash recovery.
    pub fn crash(&mut self) {
        self.process.stop("QUIT");
    }

    /// Starts the server again after [`Postgres::crash`].
    pub fn restart(&mut self) {
        self.process = Self::launch(&self.home, self.port);
        self.wait_until_ready();
    }

    /// Restarts with TLS, given the certificate and its key in PEM.
    pub fn serve_tls(&mut self, certificate: &str, key: &str) {
        self.home.write("data/server.crt", certificate);
        self.home.write("data/server.key", key);
        self.run("ALTER SYSTEM SET ssl = on");
        self.crash();
        self.restart();
    }

    /// Its URL, for the superuser.
    pub fn url(&self) -> String {
        url_at(self.port)
    }

    /// Its URL through something that listens on `port`.
    pub fn url_through(&self, port: u16) -> String {
        url_at(port)
    }

    fn try_run(&self, sql: &str) -> Result<String, String> {
        let mut psql = self.home.command("psql");
        let ran = psql.args(["-XAtq", "-c", sql, &self.url()]).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if ran.status.success() { Ok(text(&ran.stdout)) } else { Err(text(&ran.stderr)) }
    }

    /// Runs SQL that must succeed, and returns its rows as text.
    pub fn run(&self, sql: &str) -> String {
        self.try_run(sql).unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// The processor time of the server's living processes, in seconds. Only Linux tells it.
    pub fn cpu_seconds(&self) -> f64 {
        let read = |path: String| fs::read_to_string(path).unwrap_or_default();
        let children = read(format!("/proc/{0}/task/{0}/children", self.process.id()));
        let nanos = |id| read(format!("/proc/{id}/schedstat")).split(' ').next()?.parse().ok();
        children.split_whitespace().filter_map::<f64, _>(nanos).sum::<f64>() / 1e9
    }
}

/// Killing only the first process would leave its children and its shared memory behind.
impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

/// PgBouncer in transaction mode, with two connections to the server.
#[derive(Debug)]
pub struct PgBouncer {
    /// Its URL, for the superuser.
    pub url: String,
    /// Where it listens.
    pub port: u16,
    _process: Process,
    _home: Home,
}

impl PgBouncer {
    /// Starts one in front of `server`.
    pub fn before(server: &Postgres) -> Self {
        let (home, port) = (Home::new(), free_port());
        home.write("users", &format!("\"postgres\" \"{PASSWORD}\"\n"));
        let config = format!(
            "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = md5\nauth_file = users\n\
             pool_mode = transaction\ndefault_pool_size = 2\n",
            server.port
        );
        home.write("pgbouncer.ini", &config);
        let mut command = home.command("pgbouncer");
        let process = Process::listening(command.arg("pgbouncer.ini").stderr(Stdio::null()), port);
        Self { url: url_at(port), port, _process: process, _home: home }
    }
}
