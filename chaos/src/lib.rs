//! Private servers and fault injection for testing with Handfast.
//!
//! Everything here runs on loopback, in temporary folders, and goes away with its owner.
//!
//! ```no_run
//! use handfast_chaos::{Proxy, servers::Postgres};
//!
//! # async fn test() -> handfast_chaos::Result<()> {
//! let database = Postgres::shared().await?.fresh_database().await?;
//! let proxy = Proxy::to(&database).await?;
//! let url = proxy.url_for(&database); // Give this to the code under test.
//! let lost = proxy.lose_reply("PREPARE TRANSACTION");
//! // ... commit something ...
//! lost.fired().await;
//! # Ok(()) }
//! ```

pub mod backlog;
pub mod campaign;
mod error;
pub mod orders;
pub mod proxy;
pub mod servers;
pub mod steps;
mod wait;
mod worker;

pub use error::{Error, Result};
pub use proxy::Proxy;
pub use wait::{PATIENCE, eventually, eventually_some, wait_for};
pub use worker::Worker;
