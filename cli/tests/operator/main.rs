//! The operator's commands, run as the real binary against transactions that are really stuck.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod backlog;
mod brokers;
mod changes;
mod dead;
mod doctor;
mod lineage;
mod looking;
#[path = "../cli/project.rs"]
mod project;
mod scene;
mod setup;
mod telemetry;
