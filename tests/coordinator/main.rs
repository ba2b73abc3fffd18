//! The coordinator, the Postgres participant and the built-in broker, against real servers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod conformance;
mod paths;
mod support;
