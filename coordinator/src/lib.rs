//! Handfast's commit protocol, decision log and recovery.
