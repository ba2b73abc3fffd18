//! Handfast.

pub use handfast_coordinator::{
    BoxError, Builder, Coordinator, Error, ErrorKind, Health, InDoubt, Isolation, Lane, LogId,
    Options, Outcome, RecoveryReport, ResourceError, Transaction, TransactionId, Xid, participant,
};
pub use handfast_participants::*;
pub use handfast_triggers::*;
pub use sqlx;
