//! `handfast relay` between two brokers and into MariaDB, while everything is killed in turn.

use handfast_chaos::servers::{ActiveMq, Flavor, MySql, Postgres, Product};
use handfast_chaos::{Worker, eventually};
use tokio::process::Command;

const ORDERS: i64 = 2000;
const KILLS: usize = 8;

/// The target is Artemis in the second pass of `./dev test --all`, and otherwise a second Classic.
#[tokio::test]
#[ignore = "slow: `./dev test --all` runs it"]
async fn a_relay_from_classic_to_artemis_and_mariadb_is_exactly_once_under_kills() {
    let target = *Product::covered().last().unwrap();
    let (source, target, mariadb) = tokio::try_join!(
        ActiveMq::start(Product::Classic),
        ActiveMq::start(target),
        MySql::start(Flavor::MariaDb),
    )
    .unwrap();
    let log = Postgres::shared()
        .await
        .unwrap()
        .fresh_database()
        .await
        .unwrap();
    let db = mariadb.fresh_database().await.unwrap();
    let pool = sqlx::MySqlPool::connect(&db).await.unwrap();
    // No key, so that a duplicate is stored rather than refused.
    sqlx::raw_sql("create table t (n bigint)")
        .execute(&pool)
        .await
        .unwrap();

    let folder = tempfile::tempdir().unwrap();
    let (from, to) = (source.url(), target.url());
    let config = format!("log = '{log}'\n[resources]\nfrom = '{from}'\nto = '{to}'\ndb = '{db}'");
    std::fs::write(folder.path().join("handfast.toml"), config).unwrap();
    let lines: String = (0..ORDERS).map(|n| format!("{n}\n")).collect();
    std::fs::write(folder.path().join("orders"), lines).unwrap();
    let run = |arguments: &str, more: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_handfast"));
        Worker::spawn(
            command
                .current_dir(&folder)
                .args(arguments.split(' '))
                .args(more),
        )
        .unwrap()
    };
    let relay = || {
        let arguments = "relay from/in --to to/out --db db --workers 3 --batch 4 --until-empty";
        run(arguments, &["--sql", "insert into t values (?)"])
    };
    let stored = async || -> i64 {
        sqlx::query_scalar("select count(*) from t")
            .fetch_one(&pool)
            .await
            .unwrap_or(0)
    };
    let makes_progress = async || {
        let goal = ORDERS.min(stored().await + 20);
        eventually("the relay to make progress", async || {
            stored().await >= goal
        })
        .await;
    };

    run("send from/in orders", &[]).succeeds().await.unwrap();
    for _ in 0..KILLS {
        let mut victim = relay();
        makes_progress().await;
        victim.kill().await.unwrap();
    }
    let mut survivor = relay();
    makes_progress().await;
    source.restart().await.unwrap();
    makes_progress().await;
    target.crash().await.unwrap();
    assert!(stored().await < ORDERS, "the faults came too late");
    target.restart().await.unwrap();
    makes_progress().await;
    mariadb.restart().await.unwrap();
    survivor.succeeds().await.unwrap();
    run("recover", &[]).succeeds().await.unwrap();

    let receive = async |queue: &str| {
        let mut receiver = run(&format!("receive {queue} --until-empty"), &[]);
        receiver.succeeds().await.unwrap();
        let mut numbers: Vec<i64> = receiver
            .lines("")
            .iter()
            .map(|n| n.parse().unwrap())
            .collect();
        numbers.sort();
        numbers
    };
    let rows = sqlx::query_scalar::<_, i64>("select n from t order by n");
    let each_once: Vec<_> = (0..ORDERS).collect();
    assert_eq!(rows.fetch_all(&pool).await.unwrap(), each_once);
    assert_eq!(receive("to/out").await, each_once);
    assert_eq!(receive("from/in").await, [0; 0]);
}
