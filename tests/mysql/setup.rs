//! Accounts, settings and URLs.

use handfast::{ErrorKind, MySql};
use handfast_chaos::servers::{self, Flavor};

use crate::Fixture;

const INSERT: &str = "insert into t (id) values (1)";

#[tokio::test]
async fn an_account_needs_only_its_rows_and_on_mysql_the_recovery_grant() {
    let server = servers::MySql::shared().await.unwrap();
    let account = "create database modest; create user modest@'%' identified by 'secret';
                   grant select, insert on modest.* to modest@'%'";
    server.execute(account).await.unwrap();
    let url = format!("mysql://modest:secret@127.0.0.1:{}/modest", server.port());
    let f = Fixture::on(&server.url_of("modest"), MySql::open("db", &url).unwrap()).await;

    if server.flavor() == Flavor::MySql {
        let error = f.begin_both(INSERT).await.commit().await.unwrap_err();
        let grant = "GRANT XA_RECOVER_ADMIN ON *.* TO 'modest'@'%'";
        assert!(error.to_string().contains(grant), "{error}");
        assert_eq!(error.kind(), ErrorKind::Setup);
        assert!(!f.coordinator.recover().await.unwrap().is_clean());
        server.execute(grant).await.unwrap();
    }
    f.db.check().await.unwrap();
    f.begin_both(INSERT).await.commit().await.unwrap();
    assert_eq!((f.ids().await, f.other_rows().await), (vec![1], 1));
}

#[tokio::test]
async fn a_server_that_does_not_flush_may_not_prepare() {
    let server = servers::MySql::start(Flavor::under_test()).await.unwrap();
    server
        .execute("set global innodb_flush_log_at_trx_commit = 2")
        .await
        .unwrap();
    let url = server.fresh_database().await.unwrap();
    let f = Fixture::on(&url, MySql::open("db", &url).unwrap()).await;
    let error = f.begin_both(INSERT).await.commit().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Setup);
    assert!(
        error.to_string().contains("innodb_flush_log_at_trx_commit"),
        "{error}"
    );

    server
        .execute("set global innodb_flush_log_at_trx_commit = 1")
        .await
        .unwrap();
    f.begin_both(INSERT).await.commit().await.unwrap();
}

#[tokio::test]
async fn mistakes_in_the_url_are_named_without_the_password() {
    let port = servers::MySql::shared().await.unwrap().port();
    let refused = MySql::open("db", &format!("mysql://root:hunter2@127.0.0.1:{port}/x")).unwrap();
    let errors = [
        refused.check().await.unwrap_err(),
        MySql::open("db", "mysql://root:hunter2@127.0.0.1:port/x").unwrap_err(),
        MySql::open("db", "postgres://root:hunter2@127.0.0.1/x").unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Setup, "{error}");
        assert!(!format!("{error} {error:?} {refused:?}").contains("hunter2"));
    }
}
