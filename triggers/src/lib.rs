//! Handfast's consumer runtime: handlers, faults, retries, error documents, joins and history. It
//! knows no particular broker. Applications use it through the `handfast` crate; start at
//! [`Trigger`].

mod burial;
mod catch;
mod condition;
mod control;
mod dead_letter;
mod dead_queue;
mod error_document;
mod fault;
mod handler;
mod plain;
mod received;
mod relay;
mod running;
mod runtime;
mod settings;
mod state;
mod telemetry;
mod tester;
mod trigger;
mod upkeep;
mod worker;

pub use catch::{Failure, FaultType, Resolution};
pub use condition::Condition;
pub use control::{Counts, Status};
pub use dead_letter::DeadLetter;
pub use dead_queue::{DeadQueue, Disposal, Selection};
pub use error_document::{ErrorDocument, ErrorDocuments, ErrorEnvelope};
pub use fault::Fault;
pub use handler::Handler;
pub use plain::Outbox;
pub use received::{Input, Joined, Raw, Received};
pub use relay::{Relay, RelayDatabase};
pub use running::RunningTrigger;
pub use settings::MAX_CONCURRENCY;
pub use state::{STATE_RESOURCE, Suspension, register_state_resource, state_resource};
pub use tester::{Tested, Tester};
pub use trigger::{Acknowledge, Trigger};
