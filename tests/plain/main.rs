//! RabbitMQ and NATS JetStream, against real brokers. The triggers' tests run on them too.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod nats_crashes;
mod receiving;
mod sending;
mod setup;
mod support;
