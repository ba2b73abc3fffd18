//! An XA transaction coordinator: take a message, write to a database and send more messages, all
//! in one transaction that survives any crash.
//!
//! - A [`Trigger`] runs your handler for each message, exactly once.
//! - [`Coordinator`] runs transactions, and recovers those of processes that died.
//! - [`Transaction::enlist`] joins a database or a [`Broker`] to one.
//! - [`participant`], [`transport`] and [`conformance`] are for adding a kind of resource.
//!
//! The README and the pages under `docs/` are the manual.

pub use handfast_coordinator::{
    BoxError, Builder, Coordinator, Error, ErrorKind, Health, InDoubt, Isolation, Lane, LogId,
    Options, Outcome, RecoveryReport, ResourceError, Transaction, TransactionId, Xid, admin,
    participant,
};
pub use handfast_participants::*;
pub use handfast_triggers::*;
pub use sqlx;

/// Compiles the code in the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/transactions.md")]
#[doc = include_str!("../docs/messaging.md")]
#[doc = include_str!("../docs/operating.md")]
#[doc = include_str!("../docs/mysql.md")]
#[doc = include_str!("../docs/triggers.md")]
#[doc = include_str!("../docs/joins.md")]
#[doc = include_str!("../docs/activemq.md")]
struct Manual;
