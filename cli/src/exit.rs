//! How the program ends. docs/cli.md lists these codes, and scripts rely on them.

use handfast_coordinator::{Error, ErrorKind};

/// An exit code other than 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// The work was refused or could not be done.
    Failed = 1,
    /// The arguments, the configuration or a server's set-up must change first.
    Usage = 2,
    /// A server could not be reached. The same command may work later.
    Unavailable = 3,
    /// A transaction may or may not have committed.
    Unknown = 4,
    /// Branches are still in doubt.
    InDoubt = 5,
    /// All is well, except that a trigger takes no messages.
    Suspended = 6,
    /// A signal stopped the work.
    Interrupted = 130,
}

/// What a subcommand fails with.
#[derive(Debug)]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

impl Failure {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self {
            code,
            message: message.to_string(),
        }
    }

    pub fn failed(message: impl ToString) -> Self {
        Self::new(Code::Failed, message)
    }

    pub fn usage(message: impl ToString) -> Self {
        Self::new(Code::Usage, message)
    }

    /// Adds a line that says where the failure leaves things.
    pub fn note(mut self, note: impl AsRef<str>) -> Self {
        self.message = format!("{}\n{}", self.message, note.as_ref());
        self
    }
}

impl From<ErrorKind> for Code {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Transient | ErrorKind::Permanent => Self::Failed,
            ErrorKind::Setup => Self::Usage,
            ErrorKind::Unavailable => Self::Unavailable,
            ErrorKind::Unknown => Self::Unknown,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.kind().into(), error)
    }
}

impl From<handfast_chaos::Error> for Failure {
    fn from(error: handfast_chaos::Error) -> Self {
        Self::failed(error)
    }
}
