use handfast_chaos::servers::{ActiveMq, MySql, PgBouncer, Postgres};
use handfast_chaos::{Proxy, Worker, eventually};
use handfast_triggers::DeadLetter;
use nix::sys::signal::Signal;
use sqlx::{AssertSqlSafe, PgPool};

use crate::project::{Project, numbers};

const TABLE: &str = "create table t (position serial, body jsonb check (body <> '-1'))";
const INSERT: &str = "insert into t (body) values ($1::jsonb)";

async fn database() -> String {
    let server = Postgres::shared().await.unwrap();
    server.fresh_database().await.unwrap()
}

async fn with_table(url: &str) -> PgPool {
    let pool = PgPool::connect(url).await.unwrap();
    execute(&pool, TABLE).await;
    pool
}

async fn execute(pool: &PgPool, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql))
        .execute(pool)
        .await
        .unwrap();
}

/// The bodies in the table, a line each, in order of insertion.
async fn stored(pool: &PgPool) -> String {
    let sql = "select coalesce(string_agg(body::text || E'\n', '' order by position), '') from t";
    sqlx::query_scalar(sql).fetch_one(pool).await.unwrap()
}

fn configure(project: &Project, db: &str, mq: &str) {
    project.configure(format!(
        "log = '${{URL}}'\n[resources]\ndb = '{db}'\nmq = '{mq}'"
    ));
}

/// A project whose table is in the log's database, and whose queues are in another.
async fn usual() -> (Project, PgPool) {
    let project = Project::new().await;
    configure(&project, &project.url, &database().await);
    let pool = with_table(&project.url).await;
    (project, pool)
}

fn relay(project: &Project, arguments: &str, sql: &str) -> Worker {
    let mut command = project.command(&format!("relay {arguments} --db db"));
    Worker::spawn(command.args(["--sql", sql])).unwrap()
}

async fn receive(project: &Project, queue: &str) -> String {
    let arguments = format!("receive mq/{queue} --until-empty");
    project.run(&arguments, "").await.succeeded()
}

fn sorted(lines: &str) -> Vec<usize> {
    let mut numbers: Vec<_> = lines.lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort();
    numbers
}

async fn assert_stops(project: &Project, sql: &str, cause: &str) {
    let mut relay = relay(project, "mq/in --to mq/out --until-empty", sql);
    assert_eq!(
        relay.exit_code().await.unwrap(),
        Some(2),
        "{sql}: {}",
        relay.errors()
    );
    assert!(relay.errors().contains(cause), "{sql}: {}", relay.errors());
}

#[tokio::test]
async fn it_stores_and_forwards_in_order_on_every_path_and_broker() {
    let mut layouts = vec![
        (None, None),
        (Some(database().await), Some(database().await)),
    ];
    let brokers = ActiveMq::shared_urls().await.unwrap();
    layouts.extend(
        brokers
            .into_iter()
            .chain([database().await])
            .map(|mq| (None, Some(mq))),
    );
    for (db, mq) in layouts {
        let project = Project::new().await;
        let [db, mq] = [db, mq].map(|url| url.unwrap_or(project.url.clone()));
        configure(&project, &db, &mq);
        let pool = with_table(&db).await;
        project
            .run("send mq/paths.in", numbers(300))
            .await
            .succeeded();
        let mut relay = relay(
            &project,
            "mq/paths.in --to mq/paths.out --until-empty",
            INSERT,
        );
        relay.succeeds().await.unwrap();
        assert_eq!(relay.errors().trim(), "messages relayed: 300");
        assert_eq!(stored(&pool).await, numbers(300));
        assert_eq!(receive(&project, "paths.out").await, numbers(300));
        assert_eq!(receive(&project, "paths.in").await, "");
    }
}

#[tokio::test]
async fn it_batches_by_default() {
    for (flags, transactions) in [("", 2), (" --batch 1", 100)] {
        let (project, pool) = usual().await;
        project.send(numbers(100)).await;
        let arguments = format!("mq/in --until-empty{flags}");
        relay(&project, &arguments, INSERT)
            .succeeds()
            .await
            .unwrap();
        let count = sqlx::query_scalar::<_, i64>("select count(distinct xmin::text) from t");
        assert_eq!(count.fetch_one(&pool).await.unwrap(), transactions);
    }
}

#[tokio::test]
async fn it_forwards_without_a_statement_and_exits_at_once_on_a_new_queue() {
    let project = Project::new().await;
    let arguments = "relay mq/in --to mq/out --workers 3 --until-empty";
    project.run(arguments, "").await.succeeded();
    project.send(numbers(500)).await;
    project.run(arguments, "").await.succeeded();
    assert_eq!(
        sorted(&receive(&project, "out").await),
        sorted(&numbers(500))
    );
}

#[tokio::test]
async fn bodies_stay_text() {
    let (project, pool) = usual().await;
    execute(&pool, "create table raw (position serial, body text)").await;
    let bodies = [
        "'); drop table raw; --",
        "$$ $1 \\ \"q\" {a,b}",
        "NULL",
        " é😀 ",
    ];
    execute(&pool, "alter table raw add found text").await;
    // The first two are planned once for a batch, and the others for each body.
    for sql in [
        "INSERT into raw (body, found) select $1, (select max(found) from raw where $1 <> '') -- $$",
        "insert into raw (body) values ($1);",
        "insert into raw (body) values ($1); -- end loop",
        "insert into raw (body) values ($1) returning position; ",
        "with new as (insert into raw (body) values ($1)) select 1",
    ] {
        project.send(bodies.join("\n")).await;
        relay(&project, "mq/in --until-empty", sql)
            .succeeds()
            .await
            .unwrap();
        let taken =
            "with gone as (delete from raw returning *) select body from gone order by position";
        let stored = sqlx::query_scalar::<_, String>(taken);
        assert_eq!(stored.fetch_all(&pool).await.unwrap(), bodies, "{sql}");
    }
}

#[tokio::test]
async fn each_run_of_the_statement_sees_the_earlier_ones_of_its_batch() {
    // Large bodies are bound one by one.
    for padding in [0, 20_000] {
        let (project, pool) = usual().await;
        let padded = format!("{}x\n", " ".repeat(padding));
        project.send(numbers(20).replace('\n', &padded)).await;
        let sql = "insert into t (body) select to_jsonb(count(*)) from t \
                   having count(*) = rtrim($1, ' x')::int";
        relay(&project, "mq/in --until-empty", sql)
            .succeeds()
            .await
            .unwrap();
        assert_eq!(stored(&pool).await, numbers(20));
    }
}

#[tokio::test]
async fn once_it_is_under_way_the_broker_prepares_while_the_statement_runs() {
    let server = Postgres::start().await.unwrap();
    let (project, db) = (Project::new().await, server.fresh_database().await.unwrap());
    let mq = server.fresh_database().await.unwrap();
    project.configure(format!(
        "log = '{db}'\n[resources]\ndb = '{db}'\nmq = '{mq}'"
    ));
    let pool = with_table(&db).await;
    let wait = "create function after_prepare(body text) returns jsonb language plpgsql as $$ begin
        while body = '30' and not exists (select from pg_prepared_xacts where prepared > now()) loop
            perform pg_sleep(0.01);
        end loop;
        return body; end $$";
    execute(&pool, wait).await;
    project.send(numbers(40)).await;
    let sql = "insert into t (body) values (after_prepare($1))";
    let mut relay = relay(&project, "mq/in --batch 1 --until-empty", sql);
    relay.succeeds().await.unwrap();
    assert_eq!(stored(&pool).await, numbers(40));
}

#[tokio::test]
async fn a_body_that_is_refused_after_the_broker_has_prepared_is_dead_lettered_as_any_other() {
    let mut brokers = ActiveMq::shared_urls().await.unwrap();
    brokers.push(database().await);
    for (mq, has_own_log) in brokers.iter().flat_map(|mq| [(mq, false), (mq, true)]) {
        let project = Project::new().await;
        let db = if has_own_log {
            database().await
        } else {
            project.url.clone()
        };
        configure(&project, &db, mq);
        let (pool, queue) = (with_table(&db).await, format!("q{}", rand::random::<u32>()));
        let lines = numbers(150).replace("\n80\n", "\n-1\n80\n");
        project
            .run(&format!("send mq/{queue}"), lines)
            .await
            .succeeded();
        let arguments = format!("mq/{queue} --to mq/{queue}.out --batch 3 --until-empty");
        relay(&project, &arguments, INSERT)
            .succeeds()
            .await
            .unwrap();
        assert_eq!(stored(&pool).await, numbers(150));
        assert_eq!(
            receive(&project, &format!("{queue}.out")).await,
            numbers(150)
        );
        let dead = project.run(&format!("dead list mq/{queue}"), "").await;
        assert_eq!(dead.succeeded().matches("Refused").count(), 1);
    }
}

#[tokio::test]
async fn a_refused_body_is_dead_lettered_and_its_neighbours_are_not() {
    let (project, pool) = usual().await;
    execute(
        &pool,
        "alter table t add unique (body) deferrable initially deferred",
    )
    .await;
    project.send("0\nnot json\n1\n-1\n2\n2\n3\n").await;
    let mut relay = relay(&project, "mq/in --to mq/out --until-empty", INSERT);
    relay.succeeds().await.unwrap();
    for warning in [
        "invalid input syntax",
        "check constraint",
        "dead-lettered to mq/in.dead: 3",
    ] {
        assert!(relay.errors().contains(warning), "{}", relay.errors());
    }
    assert_eq!(stored(&pool).await, numbers(4));
    assert_eq!(receive(&project, "out").await, numbers(4));
    assert_eq!(receive(&project, "in.dead").await, "not json\n-1\n2\n");
}

#[tokio::test]
async fn a_wrong_statement_stops_it_and_leaves_the_queue_as_it_was() {
    let project = Project::new().await;
    let db = database().await;
    let pool = with_table(&db).await;
    execute(&pool, "create role relay_reader login password 'p'").await;
    configure(&project, &db, &project.url);
    assert_stops(&project, "insert into t valuez ($1)", "syntax error").await;

    project.send(numbers(5)).await;
    for (sql, cause) in [
        (
            "insert into missing values ($1)",
            "\"missing\" does not exist",
        ),
        ("insert into t (body) values ($1)", "is of type jsonb"),
        (
            "insert into t values ($2::int, $1::jsonb)",
            "only parameter is $1",
        ),
        ("select 1; select 2", "multiple commands"),
        ("commit", "transaction"),
        ("select pg_notify('c', $1), txid_current()", "NOTIFY"),
        (" ", "empty"),
    ] {
        assert_stops(&project, sql, cause).await;
    }
    let (_, server) = db.split_once('@').unwrap();
    configure(
        &project,
        &format!("postgres://relay_reader:p@{server}"),
        &project.url,
    );
    assert_stops(&project, INSERT, "permission denied").await;

    let broker = project.broker();
    assert!(broker.browse("in.dead", 1).await.unwrap().is_empty());
    assert!(broker.browse("out", 1).await.unwrap().is_empty());
    assert_eq!(stored(&pool).await, "");
    let mut consumer = broker.consume("in").await.unwrap();
    for number in 0..5 {
        let delivery = consumer.receive().await.unwrap();
        assert_eq!(delivery.body.as_text(), Some(&*number.to_string()));
        assert!(!delivery.is_redelivered());
        consumer.acknowledge(&[delivery]).await.unwrap();
    }
}

#[tokio::test]
async fn a_server_that_cannot_prepare_stops_it() {
    let server = Postgres::builder()
        .set("max_prepared_transactions", 0)
        .set("fsync", "off");
    let (server, project) = (server.start().await.unwrap(), Project::new().await);
    let pool = with_table(&server.url()).await;
    configure(&project, &server.url(), &project.url);
    project.send(numbers(5)).await;
    assert_stops(&project, INSERT, "max_prepared_transactions").await;
    assert_eq!(stored(&pool).await, "");
    assert_eq!(project.drain().await, numbers(5));
}

#[tokio::test]
async fn a_destination_that_the_broker_forbids_stops_it() {
    for mq in ActiveMq::shared_urls().await.unwrap() {
        let project = Project::new().await;
        configure(&project, &project.url, &mq);
        project.run("send mq/allowed", numbers(3)).await.succeeded();
        let outcome = project.run("relay mq/allowed --to mq/forbidden.out --until-empty", "");
        outcome.await.failed(2, "forbidden.out");
        assert_eq!(receive(&project, "allowed").await, numbers(3));
    }
}

#[tokio::test]
async fn arguments_that_make_no_sense_are_refused() {
    let project = Project::new().await;
    for (arguments, saying) in [
        ("mq/in", "--sql"),
        ("mq/in --to mq/in", "feed itself"),
        ("mq/in --sql x", "--db"),
        ("mq/in --to mq/out --workers 0", "1..=1024"),
        ("mq/in --db nope --sql x", "no resource is named"),
    ] {
        project
            .run(&format!("relay {arguments}"), "")
            .await
            .failed(2, saying);
    }
}

#[tokio::test]
async fn it_rides_out_an_outage_of_the_database_the_broker_and_the_log() {
    let project = Project::new().await;
    let urls = [project.url.clone(), database().await, database().await];
    let pool = with_table(&urls[1]).await;
    let mut proxies = Vec::new();
    for url in &urls {
        proxies.push(Proxy::to(url).await.unwrap());
    }
    let [log, db, mq] = [0, 1, 2].map(|at| proxies[at].url_for(&urls[at]));
    project.configure(format!(
        "log = '{log}'\n[resources]\ndb = '{db}'\nmq = '{mq}'"
    ));
    project.send(numbers(400)).await;

    proxies[1].refuse();
    let slow = "insert into t (body) select $1::jsonb from pg_sleep(0.01)";
    let mut relay = relay(&project, "mq/in --to mq/out --batch 4 --until-empty", slow);
    eventually("the wait at the start", async || {
        relay.errors().contains("waiting for")
    })
    .await;
    proxies[1].heal();
    for proxy in &proxies {
        let before = stored(&pool).await;
        eventually("progress", async || {
            stored(&pool).await.len() > before.len() + 30
        })
        .await;
        let warnings = relay.errors().matches("suspended").count();
        proxy.refuse();
        proxy.reset();
        let is_suspended = async || relay.errors().matches("suspended").count() > warnings;
        eventually("a suspension", is_suspended).await;
        proxy.heal();
    }
    relay.succeeds().await.unwrap();
    assert_eq!(stored(&pool).await, numbers(400));
    assert_eq!(receive(&project, "out").await, numbers(400));
}

#[tokio::test]
async fn kills_and_signals_lose_and_repeat_nothing() {
    let (project, pool) = usual().await;
    project.send(numbers(600)).await;
    let slow = "insert into t (body) select $1::jsonb from pg_sleep(0.02)";
    let arguments = "mq/in --to mq/out --workers 4 --batch 3";
    for (signal, code) in [
        (Signal::SIGKILL, None),
        (Signal::SIGTERM, Some(0)),
        (Signal::SIGKILL, None),
    ] {
        let before = stored(&pool).await;
        let mut relay = relay(&project, arguments, slow);
        eventually("progress", async || {
            stored(&pool).await.len() > before.len() + 50
        })
        .await;
        relay.signal(signal);
        assert_eq!(relay.exit_code().await.unwrap(), code, "{}", relay.errors());
    }
    let arguments = format!("{arguments} --until-empty");
    relay(&project, &arguments, INSERT)
        .succeeds()
        .await
        .unwrap();
    project.run("recover", "").await.succeeded();
    assert_eq!(sorted(&stored(&pool).await), sorted(&numbers(600)));
    assert_eq!(
        sorted(&receive(&project, "out").await),
        sorted(&numbers(600))
    );
}

#[tokio::test]
async fn it_works_through_pgbouncer() {
    let bouncer = PgBouncer::start(Postgres::shared().await.unwrap())
        .await
        .unwrap();
    let project = Project::new().await;
    let pool = with_table(&project.url).await;
    let (db, mq) = (
        bouncer.url_for(&project.url),
        bouncer.url_for(&database().await),
    );
    project.configure(format!(
        "log = '{db}'\n[resources]\ndb = '{db}'\nmq = '{mq}'"
    ));
    for flags in ["", " --batch 1"] {
        project.send(numbers(20)).await;
        let arguments = format!("mq/in --until-empty{flags}");
        relay(&project, &arguments, INSERT)
            .succeeds()
            .await
            .unwrap();
    }
    assert_eq!(stored(&pool).await, numbers(20).repeat(2));
}

#[tokio::test]
async fn it_runs_a_statement_on_mysql() {
    let project = Project::new().await;
    let db = MySql::shared()
        .await
        .unwrap()
        .fresh_database()
        .await
        .unwrap();
    let pool = sqlx::MySqlPool::connect(&db).await.unwrap();
    let table = "create table t (position serial, n int unique)";
    sqlx::raw_sql(table).execute(&pool).await.unwrap();
    configure(&project, &db, &project.url);
    project.send("0\n1\n1\nx\n2\n").await;
    assert_stops(&project, "insert into t (n) valuez (?)", "syntax").await;
    assert_stops(&project, "insert into missing values (?)", "doesn't exist").await;

    let mut relay = relay(
        &project,
        "mq/in --to mq/out --until-empty",
        "insert into t (n) values (?)",
    );
    relay.succeeds().await.unwrap();
    let stored = sqlx::query_scalar::<_, i32>("select n from t order by position");
    assert_eq!(stored.fetch_all(&pool).await.unwrap(), [0, 1, 2]);
    assert_eq!(receive(&project, "out").await, numbers(3));
    let dead = project.broker().browse("in.dead", 9).await.unwrap();
    let faults: Vec<_> = dead
        .into_iter()
        .flat_map(|it| DeadLetter::read(it).fault_message)
        .collect();
    assert!(
        faults[0].contains("Duplicate") && faults[1].contains("Incorrect integer"),
        "{faults:?}"
    );
}
