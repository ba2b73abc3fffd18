//! What the brokers' exceptions mean. They carry no code, only a class and a text.

use handfast_coordinator::{ErrorKind, ResourceError};

use super::openwire::{CodecError, Exception};

/// Why a command did not succeed.
#[derive(Clone, Debug)]
pub(super) enum Failure {
    /// The broker said no.
    Refused(Exception),
    /// There was no answer, so the command may have run.
    Lost(ResourceError),
}

impl Failure {
    pub fn mentions(&self, signs: &[&str]) -> bool {
        let Self::Refused(Exception { class, text }) = self else {
            return false;
        };
        signs
            .iter()
            .any(|sign| class.contains(sign) || text.contains(sign))
    }

    pub fn is_unknown_xid(&self) -> bool {
        self.mentions(&[
            "xaErrorCode:-4",
            "Transaction not started",
            "Cannot find xid",
        ])
    }

    pub fn is_client_id_taken(&self) -> bool {
        self.mentions(&["InvalidClientIDException"])
    }

    pub fn is_denied(&self) -> bool {
        // Artemis often wraps its exceptions, which leaves only their numbers.
        self.mentions(&["SecurityException", "AMQ229031", "AMQ229032", "AMQ229213"])
    }

    pub fn is_missing_destination(&self) -> bool {
        self.mentions(&["InvalidDestinationException", "AMQ229017"])
    }

    /// Whether Artemis had marked the transaction rollback-only, and has now rolled it back.
    pub fn is_rollback_only(&self) -> bool {
        self.mentions(&[".core.ActiveMQException"])
    }

    fn kind(&self) -> ErrorKind {
        let is_busy = self.mentions(&[
            "ResourceAllocationException",
            "is full",
            "IOException",
            "BrokerStoppedException",
            "IllegalStateException",
            "XAException",
            "InvalidClientIDException",
            "Unmatched acknowledge",
        ]);
        if self.is_denied() || self.mentions(&["InvalidSelectorException", "InvalidFilter"]) {
            ErrorKind::Setup
        } else if is_busy {
            ErrorKind::Unavailable
        } else {
            ErrorKind::Permanent
        }
    }
}

impl From<Failure> for ResourceError {
    fn from(failure: Failure) -> Self {
        match &failure {
            Failure::Refused(exception) => {
                Self::new(failure.kind(), format!("the broker refused: {exception}"))
            }
            Failure::Lost(error) => error.clone(),
        }
    }
}

impl From<ResourceError> for Failure {
    fn from(error: ResourceError) -> Self {
        Self::Lost(error)
    }
}

pub(super) fn unsendable(error: CodecError) -> ResourceError {
    ResourceError::permanent(format!("OpenWire cannot carry this: {error}"))
}
