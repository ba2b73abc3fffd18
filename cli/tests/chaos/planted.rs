//! The checker catches real protocol bugs.

use handfast_chaos::campaign::{Breach, BrokerKind, Bug, Campaign, DatabaseKind, name_of};

use crate::{campaign, run};

/// A fault brings a bug out only if it meets the right transaction, so a run may miss it.
async fn is_caught(bug: Bug, database: DatabaseKind, signs: &[Breach]) {
    for seed in 1..=6 {
        let report = run(Campaign {
            bug: Some(bug),
            seed,
            messages: 0,
            faults: 1 + seed,
            ..campaign(&name_of(bug), BrokerKind::Postgres, database)
        })
        .await;
        if signs.iter().any(|sign| report.findings.count(*sign) > 0) {
            return;
        }
    }
    panic!("no run found any of {signs:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_before_the_log_write() {
    is_caught(
        Bug::CommitBeforeLog,
        DatabaseKind::Postgres,
        &[Breach::Duplicated],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn recovery_without_the_abort_row() {
    let signs = [
        Breach::Duplicated,
        Breach::FalseOutcome,
        Breach::Torn,
        Breach::Damaged,
    ];
    is_caught(Bug::NoAbortRow, DatabaseKind::Postgres, &signs).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn forgetting_too_early() {
    is_caught(Bug::ForgetEarly, DatabaseKind::Log, &[Breach::Duplicated]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unknown_xid_taken_for_success() {
    is_caught(
        Bug::TrustUnknownXid,
        DatabaseKind::Postgres,
        &[Breach::SeenEarly],
    )
    .await;
}
