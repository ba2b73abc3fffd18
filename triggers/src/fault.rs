//! What an error or a panic in a handler becomes.

use std::any::{Any, type_name};
use std::backtrace::{Backtrace, BacktraceStatus};
use std::borrow::Cow;
use std::error::Error as StdError;
use std::sync::Arc;
use std::{fmt, iter};

use handfast_coordinator::{BoxError, Error, ErrorKind};

/// Why a message could not be handled: a type, a message and a stack trace.
///
/// `?` turns any error into one. It is transient if a deadlock, a serialization failure or a
/// timeout is in its source chain, or if it is [marked so](Self::transient). Any other is fatal.
#[derive(Clone)]
pub struct Fault {
    type_name: Cow<'static, str>,
    error: Arc<dyn StdError + Send + Sync>,
    backtrace: Option<Arc<Backtrace>>,
    is_marked_transient: bool,
    /// Faults of the runtime's own always end in a dead letter.
    pub(crate) is_catchable: bool,
}

impl Fault {
    /// The type of a panic in a handler.
    pub const PANIC: &'static str = "Panic";
    /// The type for a body that does not parse.
    pub const UNREADABLE: &'static str = "Unreadable";
    /// The type for a message whose handler kept killing the process.
    pub const CRASH: &'static str = "Crash";
    /// The type for a redelivered message that has no id, from a broker that cannot prepare. It
    /// may have taken effect already.
    pub const IN_DOUBT: &'static str = "InDoubt";
    /// The type for a message that RabbitMQ or NATS would not take, or had nowhere to put.
    pub const UNROUTABLE: &'static str = "Unroutable";
    /// The type for a message that meets no condition.
    pub const UNMATCHED: &'static str = "Unmatched";
    /// The type for a message that needs an activation id and has none.
    pub const NO_ACTIVATION: &'static str = "NoActivation";
    /// The type for a message of a type that is already waiting in its join.
    pub const JOIN_REPEATED: &'static str = "JoinRepeated";
    /// The type for the messages of a join that timed out.
    pub const JOIN_EXPIRED: &'static str = "JoinExpired";

    /// A fault of the type that you name, from a text or an error.
    pub fn new(type_name: impl Into<Cow<'static, str>>, cause: impl Into<BoxError>) -> Self {
        let backtrace = Backtrace::capture();
        Self {
            type_name: type_name.into(),
            error: cause.into().into(),
            backtrace: (backtrace.status() == BacktraceStatus::Captured).then(|| backtrace.into()),
            is_marked_transient: false,
            is_catchable: true,
        }
    }

    /// Marks an error or a fault as worth retrying: `.map_err(Fault::transient)?`.
    pub fn transient(cause: impl Into<Self>) -> Self {
        Self {
            is_marked_transient: true,
            ..cause.into()
        }
    }

    pub(crate) fn of_runtime(type_name: &'static str, cause: impl Into<BoxError>) -> Self {
        Self {
            backtrace: None,
            is_catchable: false,
            ..Self::new(type_name, cause)
        }
    }

    pub(crate) fn of_panic(payload: &(dyn Any + Send)) -> Self {
        let text = (payload.downcast_ref::<&str>().copied())
            .or(payload.downcast_ref::<String>().map(String::as_str));
        Self {
            // The stack has unwound by now. The panic hook has printed it.
            backtrace: None,
            ..Self::new(Self::PANIC, text.unwrap_or("the handler panicked"))
        }
    }

    /// The name given to [`Fault::new`], or the Rust path of the error that `?` converted.
    pub fn type_name(&self) -> &str {
        &self.type_name
    }

    /// The error's message.
    pub fn message(&self) -> String {
        self.error.to_string()
    }

    /// The source chain, a cause a line, and then the backtrace if `RUST_BACKTRACE` asked for one.
    pub fn stack_trace(&self) -> String {
        let causes = self.chain().skip(1);
        let causes = causes.map(|cause| format!("caused by: {cause}"));
        let lines = iter::once(self.to_string()).chain(causes);
        let backtrace = self.backtrace.iter().map(ToString::to_string);
        lines.chain(backtrace).collect::<Vec<_>>().join("\n")
    }

    /// Whether the same work may succeed if it is tried again.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind(), ErrorKind::Transient | ErrorKind::Unavailable)
    }

    /// Finds an error of this type along the source chain.
    pub fn find<E: StdError + 'static>(&self) -> Option<&E> {
        self.chain().find_map(|error| error.downcast_ref())
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match ErrorKind::of(&*self.error) {
            ErrorKind::Permanent if self.is_marked_transient => ErrorKind::Transient,
            // A primary that was demoted refuses every message alike.
            ErrorKind::Permanent if self.sql_state().as_deref() == Some("25006") => {
                ErrorKind::Unavailable
            }
            kind => kind,
        }
    }

    pub(crate) fn sql_state(&self) -> Option<String> {
        let error = self.find::<sqlx::Error>()?.as_database_error()?;
        Some(error.code()?.into_owned())
    }

    pub(crate) fn chain(&self) -> impl Iterator<Item = &(dyn StdError + 'static)> {
        iter::successors(Some(&*self.error as &dyn StdError), |&error| error.source())
    }

    /// The fault for a failed commit. That it rolled back goes without saying.
    pub(crate) fn of_commit(error: Error) -> Self {
        match error {
            Error::RolledBack { cause, .. } => Self::new(type_name::<Error>(), cause),
            other => other.into(),
        }
    }
}

impl<E: Into<BoxError>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::new(type_name::<E>(), error)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.type_name, self.error)
    }
}

impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.stack_trace())
    }
}
