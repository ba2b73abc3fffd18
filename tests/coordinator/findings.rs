//! Cases that the model check or the chaos campaign found.

use handfast_chaos::Proxy;

use crate::support::*;

#[tokio::test]
async fn a_commit_row_that_a_failover_replaced_commits_nothing() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, [_log, db, _mq]) = urls.proxied().await;
    let owner = proxied.start().await;
    let commit = db.hold("commit prepared");
    tokio::spawn(owner.written(1).await.commit());
    commit.fired().await;
    owner.die().await;

    let log = Proxy::to(&urls.log).await.unwrap();
    let flush = log.hold("set is_commit = is_commit where ctid");
    let mut survivor = urls.clone();
    survivor.log = log.url_for(&urls.log);
    let _survivor = survivor.start().await;
    flush.fired().await;
    // The row that was read had not reached the standby, and there an abort row won.
    execute(&urls.log, "update handfast.decisions set is_commit = false").await;
    flush.release();
    urls.assert_settles_at(0).await;
}
