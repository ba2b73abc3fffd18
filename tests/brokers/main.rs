//! ActiveMQ Classic and Artemis, against real brokers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod conformance;
mod connections;
mod consuming;
mod failures;
mod interop;
mod lanes;
mod refusals;
mod rivals;
mod sending;
mod support;
