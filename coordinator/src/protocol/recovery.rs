//! What anyone may conclude about a transaction from the log and from scans.

use serde::Serialize;

use super::Decision;
use crate::participant::{Content, Finish};

/// What the log holds about one transaction, read in one snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Facts {
    /// Its row, if there is one.
    pub row: Option<Row>,
    /// Its owner, if the log knows that incarnation.
    pub owner: Option<OwnerFacts>,
}

/// A transaction's row in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Row {
    /// What it says.
    pub decision: Decision,
    /// False for an abort row that a slow recoverer may have written after the transaction had
    /// committed and been forgotten.
    pub is_certain: bool,
}

/// What the log holds about a transaction's owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OwnerFacts {
    /// Its lease has not lapsed.
    pub is_alive: bool,
    /// It has recorded that it is done with this transaction.
    pub has_acknowledged: bool,
    /// The log may have lost commit rows of this owner.
    pub is_suspect: bool,
}

/// What recovery does about a transaction that has a prepared branch or an unfinished row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// Make sure that the row is durable, then finish the branches as it says.
    Follow(Decision),
    /// Propose an abort row, and follow whichever row wins.
    ProposeAbort,
    /// The owner is still at work.
    Wait,
    /// The log has never heard of the owner, so the branch is not provably ours.
    HandsOff,
    /// The commit row may have been lost. Only an operator can know.
    AskOperator,
}

/// Decides what recovery does.
pub fn judge(facts: Facts) -> Verdict {
    match (facts.row, facts.owner) {
        (Some(row), _) => Verdict::Follow(row.decision),
        (None, None) => Verdict::HandsOff,
        (None, Some(owner)) if owner.is_alive && !owner.has_acknowledged => Verdict::Wait,
        (None, Some(owner)) if owner.is_suspect => Verdict::AskOperator,
        // A live owner gives up at the transaction's deadline, and acknowledges it. A branch that
        // is prepared after that is one whose request arrived late.
        (None, Some(_)) => Verdict::ProposeAbort,
    }
}

/// Which branches of a committed transaction may be committed now, given each one's content and
/// whether it is confirmed finished. Empty when all are.
pub fn next_wave(branches: &[(Content, bool)]) -> Vec<usize> {
    let waiting = || {
        branches
            .iter()
            .enumerate()
            .filter(|(_, (_, is_confirmed))| !is_confirmed)
    };
    let first = waiting().map(|(_, (content, _))| content).min();
    waiting()
        .filter(|(_, (content, _))| Some(content) == first)
        .map(|(index, _)| index)
        .collect()
}

/// Whether a successful scan shows that a branch named in a commit row is finished. An earlier
/// scan may predate the prepare, and one of another server says nothing.
pub fn is_confirmed_by_scan(began_after_row: bool, is_same_server: bool, is_listed: bool) -> bool {
    began_after_row && is_same_server && !is_listed
}

/// Whether the answer to a commit confirms a branch. `is_gone` is what a scan
/// [showed](is_confirmed_by_scan): a server also calls an xid unknown while another connection has it.
pub fn is_confirmed_by_answer(answer: Finish, is_gone: bool) -> bool {
    match answer {
        Finish::Done => true,
        Finish::UnknownXid => is_gone,
        // The damage has to be recorded first.
        Finish::Heuristic => false,
    }
}

/// Whether the answer to a rollback makes an abort row [certain](Row::is_certain). Only a branch
/// that was still prepared shows that the transaction had not committed and been forgotten.
pub fn proves_abort(answer: Finish) -> bool {
    answer == Finish::Done
}

/// The answer to a look-up by id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The transaction committed. A branch that is unreachable commits when it is back.
    Committed,
    /// The transaction rolled back.
    RolledBack,
    /// The transaction is running, or waits for recovery.
    Pending,
    /// The log cannot say. It has no row for a one-phase commit, for most rollbacks, or for a
    /// commit that is past the retention time. This does not mean rolled back.
    NoRecord,
}

/// Answers a look-up. `is_in_progress` is true if the transaction is known to be running, or to
/// have had a prepared branch, just before the facts were read.
pub fn look_up(facts: Facts, is_in_progress: bool) -> Outcome {
    match facts.row {
        Some(Row {
            decision: Decision::Commit,
            ..
        }) => Outcome::Committed,
        Some(Row {
            is_certain: true, ..
        }) => Outcome::RolledBack,
        _ if is_in_progress || judge(facts) == Verdict::Wait => Outcome::Pending,
        _ => Outcome::NoRecord,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undecided(is_alive: bool, has_acknowledged: bool, is_suspect: bool) -> Facts {
        let owner = Some(OwnerFacts {
            is_alive,
            has_acknowledged,
            is_suspect,
        });
        Facts { row: None, owner }
    }

    #[test]
    fn a_missing_row_leads_to_abort_only_when_the_log_is_trusted_and_the_owner_is_done() {
        assert_eq!(judge(undecided(true, false, false)), Verdict::Wait);
        assert_eq!(judge(undecided(true, true, false)), Verdict::ProposeAbort);
        assert_eq!(judge(undecided(false, false, false)), Verdict::ProposeAbort);
        assert_eq!(judge(undecided(false, false, true)), Verdict::AskOperator);
        assert_eq!(
            judge(Facts {
                row: None,
                owner: None
            }),
            Verdict::HandsOff
        );
    }

    #[test]
    fn neither_a_missing_row_nor_an_uncertain_one_reads_as_rolled_back() {
        let mut facts = undecided(false, true, false);
        assert_eq!(look_up(facts, false), Outcome::NoRecord);
        facts.row = Some(Row {
            decision: Decision::Abort,
            is_certain: false,
        });
        assert_eq!(look_up(facts, false), Outcome::NoRecord);
    }

    #[test]
    fn waves_go_from_rows_to_messages() {
        use Content::{Both, Messages, Rows};
        assert_eq!(
            next_wave(&[(Messages, false), (Rows, false), (Rows, false)]),
            [1, 2]
        );
        assert_eq!(
            next_wave(&[(Messages, false), (Rows, true), (Both, false)]),
            [2]
        );
        assert!(next_wave(&[(Messages, true), (Rows, true)]).is_empty());
    }
}
