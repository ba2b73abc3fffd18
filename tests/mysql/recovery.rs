//! Lost replies, lost connections and other sessions' branches.

use std::time::Duration;

use handfast::participant::{Enlist, Finish, PreparedId};
use handfast::{Error, ErrorKind, MySql, Options, Xid};
use handfast_chaos::steps::{Call, Hook, Moment};
use handfast_chaos::{Proxy, eventually, eventually_some, servers};
use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection};

use crate::{Fixture, execute, fresh_database};

const INSERT: &str = "insert into t (id) values (1)";

async fn behind_proxy() -> (Fixture, Proxy, MySql) {
    let url = fresh_database().await;
    let proxy = Proxy::to(&url).await.unwrap();
    let db = MySql::open("db", &proxy.url_for(&url)).unwrap();
    (
        Fixture::on(&url, db).await,
        proxy,
        MySql::open("db", &url).unwrap(),
    )
}

async fn listed(db: &MySql) -> Vec<PreparedId> {
    let scan = db.participant().recover().await.unwrap();
    scan.prepared.into_iter().map(|branch| branch.id).collect()
}

async fn ours(f: &Fixture, db: &MySql) -> Vec<Xid> {
    let ours = listed(db).await.into_iter().filter_map(|id| match id {
        PreparedId::Xid(xid) if xid.origin()?.0 == f.coordinator.log_id() => Some(xid),
        _ => None,
    });
    ours.collect()
}

#[tokio::test]
async fn a_lost_reply_to_prepare_rolls_back() {
    let (f, proxy, direct) = behind_proxy().await;
    let lost = proxy.lose_reply("XA PREPARE");
    let outcome = f.begin_both(INSERT).await.commit().await;
    assert!(lost.has_fired());
    assert!(
        matches!(outcome, Err(Error::RolledBack { .. })),
        "{outcome:?}"
    );
    // This waits for the branch's lock, and would fail if its row had been committed.
    execute(&f.direct, INSERT).await;
    assert_eq!((ours(&f, &direct).await, f.other_rows().await), (vec![], 0));
}

#[tokio::test]
async fn a_lost_reply_to_commit_still_commits_with_no_alarm() {
    let (f, proxy, _) = behind_proxy().await;
    let lost = proxy.lose_reply("XA COMMIT");
    f.begin_both(INSERT).await.commit().await.unwrap();
    assert!(lost.has_fired());
    assert_eq!((f.ids().await, f.other_rows().await), (vec![1], 1));
    assert!(f.coordinator.recover().await.unwrap().is_clean());
}

#[tokio::test]
async fn a_one_phase_commit_is_unknown_only_once_it_was_sent() {
    let (f, proxy, _) = behind_proxy().await;
    for (pattern, is_unknown) in [("XA END", false), ("ONE PHASE", true)] {
        proxy.lose_reply(pattern);
        let error = f
            .coordinator
            .run(async |tx| f.sql(tx, INSERT).await)
            .await
            .unwrap_err();
        assert_eq!(error.kind() == ErrorKind::Unknown, is_unknown, "{error}");
        assert_eq!(f.ids().await.len(), usize::from(is_unknown));
    }
}

#[tokio::test]
async fn a_connection_that_goes_silent_after_prepare_holds_nothing_up() {
    let (f, proxy, _) = behind_proxy().await;
    let held = proxy.hold("XA COMMIT");
    f.begin_both(INSERT).await.commit().await.unwrap();
    assert!(held.has_fired());
    eventually("the commit", async || f.ids().await == [1]).await;
    held.release();
    held.answered().await;
    assert!(f.coordinator.recover().await.unwrap().is_clean());
}

#[tokio::test]
async fn a_prepare_that_lands_after_the_rollback_is_swept() {
    let (f, proxy, direct) = behind_proxy().await;
    let held = proxy.hold("XA PREPARE");
    let tx = f.begin_both(INSERT).await;
    let (outcome, ()) = tokio::join!(tx.commit(), async {
        held.fired().await;
        proxy.reset();
    });
    assert!(
        matches!(outcome, Err(Error::RolledBack { .. })),
        "{outcome:?}"
    );
    proxy.refuse();
    proxy.reset();
    held.release();
    eventually("the late prepare", async || {
        ours(&f, &direct).await.len() == 1
    })
    .await;
    proxy.heal();
    eventually("the sweep", async || ours(&f, &direct).await.is_empty()).await;
    assert!(f.ids().await.is_empty());
}

#[tokio::test]
async fn the_server_frees_the_locks_of_an_owner_that_is_cut_off() {
    let (f, proxy, _) = behind_proxy().await;
    f.session().await;
    let options = Options::default().timeout(Duration::from_secs(3));
    let tx = f.coordinator.begin_with(&options).unwrap();
    f.sql(&tx, INSERT).await.unwrap();
    proxy.black_hole();
    // This would fail with a lock wait timeout if the branch lived on.
    execute(&f.direct, INSERT).await;
}

/// On MariaDB, finishing a branch while its session closes can lose it. So it must have left the
/// session by the time it votes.
#[tokio::test]
async fn a_branch_leaves_its_session_when_it_prepares() {
    let (f, _proxy, direct) = behind_proxy().await;
    let (votes, mut voted) = tokio::sync::mpsc::unbounded_channel();
    let hook = Hook::new(move |step| {
        let votes = votes.clone();
        async move {
            if (step.moment, step.call) == (Moment::After, Call::Prepare) {
                votes.send(()).unwrap();
                std::future::pending().await
            }
        }
    });
    let paused = MySql::from_pool("paused", f.direct.clone());
    f.coordinator
        .register_participant(hook.wrap(paused.participant()))
        .unwrap();
    let tx = f.coordinator.begin().unwrap();
    tx.enlist(&paused)
        .await
        .unwrap()
        .execute(INSERT)
        .await
        .unwrap();
    f.write_other(&tx).await;
    tokio::spawn(tx.commit());
    voted.recv().await.unwrap();

    let xid = ours(&f, &direct).await.pop().unwrap();
    assert_eq!(
        direct.participant().commit(&xid, None).await.unwrap(),
        Finish::Done
    );
    assert_eq!(f.ids().await, [1]);
}

#[tokio::test]
async fn a_branch_that_a_live_connection_holds_is_not_taken_for_finished() {
    let url = fresh_database().await;
    let f = Fixture::on(&url, MySql::open("db", &url).unwrap()).await;
    let xid = Xid::new(131_077, b"\0\xff'foreign", b"\x80").unwrap();
    let literal = "X'00ff27666f726569676e', X'80', 131077";
    let mut holder = MySqlConnection::connect(&url).await.unwrap();
    let prepare = format!(
        "set @a = 0 /*!80029 , xa_detach_on_prepare = off */;
         xa start {literal}; {INSERT}; xa end {literal}; xa prepare {literal}"
    );
    holder.execute(AssertSqlSafe(prepare)).await.unwrap();

    let participant = f.db.participant();
    assert!(listed(&f.db).await.contains(&PreparedId::Xid(xid.clone())));
    let error = participant.commit(&xid, None).await.unwrap_err();
    assert!(error.to_string().contains("still holds it"), "{error}");
    assert!(participant.rollback(&xid, None).await.is_err());
    assert!(
        f.coordinator.recover().await.unwrap().is_clean(),
        "it is not ours"
    );

    holder
        .execute(AssertSqlSafe(format!("xa commit {literal}")))
        .await
        .unwrap();
    assert_eq!(
        participant.commit(&xid, None).await.unwrap(),
        Finish::UnknownXid
    );
}

#[tokio::test]
async fn a_scan_fails_while_the_server_is_down_and_names_the_same_data_afterwards() {
    let server = servers::MySql::start(servers::Flavor::under_test())
        .await
        .unwrap();
    let open = async || MySql::open("db", &server.fresh_database().await.unwrap()).unwrap();
    let (db, elsewhere) = (open().await.participant(), open().await.participant());
    let before = db.recover().await.unwrap().server;
    assert_ne!(elsewhere.recover().await.unwrap().server, before);

    server.crash().await.unwrap();
    assert_eq!(
        db.recover().await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    server.restart().await.unwrap();
    let after = eventually_some("a scan", async || db.recover().await.ok()).await;
    assert_eq!(after.server, before);
    // Its idle connection died with the server.
    elsewhere.recover().await.unwrap();
}
