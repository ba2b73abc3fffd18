//! ActiveMQ Classic and Artemis, against real brokers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod conformance;
