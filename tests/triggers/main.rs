//! Triggers, on the built-in broker and on each ActiveMQ that the run covers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod acknowledgement;
mod batches;
mod crashes;
mod delivery_limit;
mod error_documents;
mod faults;
mod history;
mod joins;
mod lifecycle;
mod outages;
mod rig;
mod tester;
