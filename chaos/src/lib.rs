//! Private servers and fault injection for testing with Handfast.
