//! A folder with a `handfast.toml`, to run the binary in.

use std::path::PathBuf;
use std::process::Stdio;

use handfast_chaos::servers::Postgres;
use handfast_chaos::{PATIENCE, Worker};
use handfast_participants::Broker;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_handfast");

pub struct Project {
    folder: TempDir,
    /// The database of the log and of the resource `mq`. The variable `URL` holds it too.
    pub url: String,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Project {
    pub async fn new() -> Self {
        let url = Postgres::shared()
            .await
            .unwrap()
            .fresh_database()
            .await
            .unwrap();
        let project = Self {
            folder: TempDir::new().unwrap(),
            url,
        };
        project.configure("log = '${URL}'\n[resources]\nmq = '${URL}'\n");
        project
    }

    pub fn configure(&self, text: impl AsRef<[u8]>) {
        self.write("handfast.toml", text);
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        std::fs::write(&path, contents).unwrap();
        path
    }

    pub fn broker(&self) -> Broker {
        Broker::open("mq", &self.url).unwrap()
    }

    /// `arguments` are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(arguments.split(' ')).current_dir(&self.folder);
        command.env("URL", &self.url).kill_on_drop(true);
        command
    }

    pub fn spawn(&self, arguments: &str) -> Worker {
        Worker::spawn(&mut self.command(arguments)).unwrap()
    }

    pub async fn run(&self, arguments: &str, input: impl AsRef<[u8]>) -> Outcome {
        let mut command = self.command(arguments);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        // A command that fails early reads none of it.
        let _ = child.stdin.take().unwrap().write_all(input.as_ref()).await;
        let output = tokio::time::timeout(PATIENCE, child.wait_with_output()).await;
        let output = output.unwrap().unwrap();
        Outcome {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// Sends lines to `mq/in`.
    pub async fn send(&self, lines: impl AsRef<[u8]>) {
        self.run("send mq/in", lines).await.succeeded();
    }

    /// Empties `mq/in`.
    pub async fn drain(&self) -> String {
        self.run("receive mq/in --until-empty", "")
            .await
            .succeeded()
    }
}

impl Outcome {
    /// Returns standard output.
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn failed(&self, code: i32, saying: &str) {
        assert_eq!(self.code, Some(code), "{self:?}");
        assert!(
            self.stderr.contains(saying),
            "expected {saying:?} in {self:?}"
        );
    }
}

/// The lines `0` to `count - 1`.
pub fn numbers(count: usize) -> String {
    (0..count).map(|number| format!("{number}\n")).collect()
}
