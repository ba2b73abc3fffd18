//! What a catch handler is chosen by, is given, and answers.

use std::error::Error as StdError;

use crate::{Fault, Joined, Received};

/// Which faults a catch handler takes. A string converts to the faults whose
/// [type name](Fault::type_name) it is, with or without the module path.
#[derive(Clone, Debug)]
pub struct FaultType(Test);

#[derive(Clone, Debug)]
enum Test {
    Named(String),
    Passes(fn(&Fault) -> bool),
}

impl FaultType {
    /// The faults that have an `E` anywhere in their source chain.
    pub fn of<E: StdError + 'static>() -> Self {
        Self(Test::Passes(|fault| fault.find::<E>().is_some()))
    }

    pub(crate) fn matches(&self, fault: &Fault) -> bool {
        match &self.0 {
            Test::Passes(test) => test(fault),
            Test::Named(name) => (fault.type_name().strip_suffix(name))
                .is_some_and(|path| path.is_empty() || path.ends_with("::")),
        }
    }
}

impl From<&str> for FaultType {
    fn from(name: &str) -> Self {
        Self(Test::Named(name.to_owned()))
    }
}

/// A message whose handler failed for good, and why. The handler's work has been rolled back.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(crate) fault: Fault,
    pub(crate) joined: Joined,
    pub(crate) attempts_left: u32,
}

impl Failure {
    /// What went wrong.
    pub fn fault(&self) -> &Fault {
        &self.fault
    }

    /// The message; after an All join, the last to arrive.
    pub fn received(&self) -> &Received {
        self.joined.last()
    }

    /// All the messages of the join.
    pub fn joined(&self) -> &Joined {
        &self.joined
    }

    /// How often [`Resolution::Retry`] can still run the handler.
    pub fn attempts_left(&self) -> u32 {
        self.attempts_left
    }
}

/// What a catch handler wants done with the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    /// Roll back the catch handler's work, and run the handler again after a backoff. With no
    /// attempt left, the retries have run out.
    Retry,
    /// Commit the catch handler's work and consume the message. There is no error document.
    Discard,
    /// Commit the catch handler's work, dead-letter the message and publish the error document.
    DeadLetter,
}
