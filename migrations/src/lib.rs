//! The SQL that Handfast keeps in Postgres.
