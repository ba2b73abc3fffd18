//! The `handfast` binary, run as its users run it.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod config;
mod demo;
mod plain;
mod project;
mod receive;
mod recover;
mod relay;
mod send;
