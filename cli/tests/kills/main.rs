//! A real worker process meets a fault at every step of each commit path.
//!
//! [`harness`] knows only URLs. Each module beside it brings one kind of server.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bridge;
mod brokers;
mod harness;
mod mysql;
mod postgres;
