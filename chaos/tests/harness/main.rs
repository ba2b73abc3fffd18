//! The private servers and the proxy do what other tests rely on.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod postgres;
mod process;
mod proxy;
