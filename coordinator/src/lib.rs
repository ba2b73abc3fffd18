//! Handfast's commit protocol, decision log and recovery. It knows no broker and no message.
//! Applications use it through the `handfast` crate; [`protocol`] explains how it works.

pub mod admin;
mod backoff;
mod builder;
mod completion;
pub mod conformance;
mod coordinator;
mod error;
mod finish;
mod health;
mod lane;
mod lease;
mod limits;
mod log;
mod options;
pub mod participant;
pub mod postgres;
pub mod protocol;
mod recovery;
mod resource;
mod supervisor;
mod telemetry;
mod transaction;
mod xid;

pub use backoff::Backoff;
pub use builder::Builder;
pub use coordinator::Coordinator;
pub use error::{BoxError, Error, ErrorKind, ResourceError};
pub use health::Health;
pub use lane::Lane;
pub use options::{Isolation, Options};
pub use protocol::Outcome;
pub use recovery::{InDoubt, RecoveryReport};
pub use transaction::Transaction;
pub use xid::{LogId, TransactionId, Xid};
