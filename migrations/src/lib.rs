//! The SQL that Handfast keeps in Postgres, as plain files.
//!
//! `{schema}` in a file stands for the quoted name of the schema. Once released, a file never
//! changes, and a later one only adds: tables, indexes, functions, and columns that have a
//! default. That is what lets an older binary keep running through a rolling deploy.

/// A set of tables that is installed and upgraded as a whole.
#[derive(Clone, Copy, Debug)]
pub struct Component {
    /// The name under which the `migrations` table records it.
    pub name: &'static str,
    /// The SQL of versions 1, 2 and so on.
    pub steps: &'static [&'static str],
}

/// The decision log.
pub const LOG: Component = Component {
    name: "log",
    steps: &[include_str!("../log/001_create.sql")],
};

/// The built-in broker.
pub const QUEUE: Component = Component {
    name: "queue",
    steps: &[include_str!("../queue/001_create.sql")],
};

/// The state of triggers. It needs [`LOG`] in the same schema.
pub const TRIGGERS: Component = Component {
    name: "triggers",
    steps: &[include_str!("../triggers/001_create.sql")],
};
