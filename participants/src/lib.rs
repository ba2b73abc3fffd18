//! Handfast's message model and resource managers.
