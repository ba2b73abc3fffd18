//! The coordinator, the Postgres participant and the built-in broker, against real servers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod conformance;
mod findings;
mod lineage;
mod lost_replies;
mod migrations;
mod paths;
mod queue;
mod recovery;
mod sql;
mod support;
mod transactions;
