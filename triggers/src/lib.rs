//! Handfast's consumer runtime.
