//! A running `handfast` process, to watch and to signal.

use std::process::Stdio;
use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::task::JoinHandle;

use crate::{Error, PATIENCE, Result, wait_for};

/// A child process whose output is collected. Dropping this kills it.
#[derive(Debug)]
pub struct Worker {
    child: Child,
    input: Option<ChildStdin>,
    output: Transcript,
    errors: Transcript,
}

#[derive(Debug)]
struct Transcript {
    lines: Arc<Mutex<Vec<String>>>,
    reading: JoinHandle<()>,
}

impl Transcript {
    fn of(stream: Option<impl AsyncRead + Send + Unpin + 'static>) -> Self {
        let lines = Arc::<Mutex<Vec<String>>>::default();
        let collected = lines.clone();
        let reading = tokio::spawn(async move {
            let Some(stream) = stream else { return };
            let mut stream = BufReader::new(stream).lines();
            while let Ok(Some(line)) = stream.next_line().await {
                collected.lock().push(line);
            }
        });
        Self { lines, reading }
    }
}

impl Worker {
    /// Starts `command` in a process group of its own, out of the reach of Ctrl-C.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command
            .process_group(0)
            .kill_on_drop(true)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        Ok(Self {
            input: child.stdin.take(),
            output: Transcript::of(child.stdout.take()),
            errors: Transcript::of(child.stderr.take()),
            child,
        })
    }

    /// The process id, until the process has been waited for.
    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    /// The rest of each line so far on standard output that starts with `prefix`.
    pub fn lines(&self, prefix: &str) -> Vec<String> {
        let lines = self.output.lines.lock();
        let matching = lines.iter().filter_map(|line| line.strip_prefix(prefix));
        matching.map(str::to_owned).collect()
    }

    /// Takes the lines so far out of standard output, so that a long run does not pile them up.
    pub fn take_lines(&self) -> Vec<String> {
        std::mem::take(&mut self.output.lines.lock())
    }

    /// All of standard error so far.
    pub fn errors(&self) -> String {
        self.errors.lines.lock().join("\n")
    }

    /// Whether the process has closed its output, and all of that has been collected.
    pub fn has_ended(&self) -> bool {
        self.output.reading.is_finished() && self.errors.reading.is_finished()
    }

    /// Waits for a line on standard output that starts with `prefix`.
    pub async fn says(&self, prefix: &str) -> Result<()> {
        let said = wait_for(prefix, || async {
            let has_ended = self.has_ended();
            let has_said = !self.lines(prefix).is_empty();
            (has_said || has_ended).then_some(has_said)
        });
        match said.await {
            Ok(true) => Ok(()),
            _ => Err(self.failure(format!("never said {prefix:?}"))),
        }
    }

    /// Writes to standard input. A newline lets a paused `handfast worker` go on.
    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        let Some(input) = &mut self.input else {
            return Err(self.failure("has no input any more"));
        };
        match input.write_all(bytes.as_ref()).await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.failure(format!("took no input: {error}"))),
        }
    }

    /// Ends standard input.
    pub fn close_input(&mut self) {
        self.input = None;
    }

    /// Sends a signal, unless the process has been waited for.
    pub fn signal(&self, signal: Signal) {
        if let Some(id) = self.id() {
            // A child that has not been waited for can always be signalled.
            let _ = kill(Pid::from_raw(id.cast_signed()), signal);
        }
    }

    /// Sends SIGKILL and waits for the end.
    pub async fn kill(&mut self) -> Result<()> {
        self.signal(Signal::SIGKILL);
        self.exit_code().await.map(drop)
    }

    /// Waits for the end, and for all the output. There is no code if a signal ended the process.
    pub async fn exit_code(&mut self) -> Result<Option<i32>> {
        let Ok(status) = tokio::time::timeout(PATIENCE, self.child.wait()).await else {
            return Err(self.failure("did not end"));
        };
        wait_for("the last output", || async {
            self.has_ended().then_some(())
        })
        .await?;
        Ok(status?.code())
    }

    /// Waits for the end, which must be a success.
    pub async fn succeeds(&mut self) -> Result<()> {
        match self.exit_code().await? {
            Some(0) => Ok(()),
            code => Err(self.failure(format!("ended with code {code:?}"))),
        }
    }

    fn failure(&self, problem: impl Into<String>) -> Error {
        Error::Server {
            name: "handfast".into(),
            problem: problem.into(),
            log: self.errors(),
        }
    }
}
