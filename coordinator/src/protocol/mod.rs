//! The decisions of the commit protocol and of recovery, free of I/O and of clocks.
//!
//! The coordinator performs what this module decides, and so can a model checker. Applications
//! need none of it.
//!
//! The protocol is two-phase commit with one twist: the owner is not the only one who may decide.
//! A transaction's outcome is the first row that anyone writes for it in the log. Its duties, in
//! order, and what a crash after each leaves behind:
//!
//! 1. Prepare the branches. They stay prepared with no row, and recovery writes an abort row.
//! 2. Write the commit row, which names them. Recovery finds it and commits them.
//! 3. Commit the branches in [waves](next_wave), rows before messages. Recovery commits the rest.
//! 4. Acknowledge the transaction with the next lease renewal. Only then may the row be forgotten.
//!
//! Leases only say when recovery should try. If it wrongly takes an owner for dead, the two race
//! for the row and both obey the winner, so a paused process costs a rollback and nothing more.
//!
//! All of this rests on the log keeping what it has confirmed. A log that was restored or failed
//! over asynchronously may lack commit rows, so there a missing row is [no reason to
//! abort](Verdict::AskOperator).

mod owner;
mod recovery;

pub use owner::{Ballot, BranchState, Candidate, Owner, Report, Step};
pub use recovery::{
    Facts, Outcome, OwnerFacts, Row, Verdict, is_confirmed_by_answer, is_confirmed_by_scan, judge,
    look_up, next_wave, proves_abort,
};

/// What a row in the log says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    /// Every branch commits.
    Commit,
    /// Every branch rolls back.
    Abort,
}
