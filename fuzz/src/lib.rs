//! The OpenWire codec, compiled alone. It is private to its own crate.

#[path = "../../participants/src/activemq/openwire/mod.rs"]
pub mod openwire;
