//! What the compiler says of the closures that people write first.

use std::{path::PathBuf, process::Command};

/// What the compiler says of `code`, against the `tidegate` that these tests were built with.
fn compiler_errors(code: &str) -> String {
    let dependencies = std::env::current_exe().unwrap().with_file_name("");
    let files = std::fs::read_dir(&dependencies).unwrap().map(|entry| entry.unwrap().path());
    let is_library = |path: &PathBuf| {
        path.extension().is_some_and(|it| it == "rlib")
            && path.file_name().unwrap().to_string_lossy().starts_with("libtidegate-")
    };
    let library =
        files.filter(is_library).max_by_key(|path| path.metadata().unwrap().modified().unwrap());
    let directory = tempfile::TempDir::new().unwrap();
    let source = directory.path().join("app.rs");
    std::fs::write(&source, format!("use tidegate::*; fn main() {{ let _ = {code}; }}")).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.current_dir(tidegate_tests::repository()).args(["--edition=2024", "--emit=metadata"]);
    rustc
        .arg(format!("--extern=tidegate={}", library.unwrap().display()))
        .arg("-L")
        .arg(dependencies);
    let output = rustc.arg("--out-dir").arg(directory.path()).arg(source).output().unwrap();
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_closure_that_borrows_the_request_is_shown_the_form_to_use() {
    let (cloned, block) = ("end the closure with `.cloned()`", "async move { … }");
    for (code, advice) in [
        (r#"KeyBy::with(|r| r.headers.get("x-key"))"#, cloned),
        ("RateLimitLayer::new(Rules::default()).key(|r| r.extensions.get::<Identity>())", cloned),
        (r#"Rule::new(1, "1m").plan_async(async |r| r.extensions.get().copied())"#, block),
    ] {
        let errors = compiler_errors(code);
        assert!(errors.contains(advice), "{errors}");
    }
    assert_eq!(compiler_errors(r#"KeyBy::with(|r| r.headers.get("x-key").cloned())"#), "");
}
