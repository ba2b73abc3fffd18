//! Unit tests of handlers, as a user writes them.

use handfast::sqlx::{self, PgPool};
use handfast::{
    Broker, Fault, Joined, Message, Postgres, Received, Redeliveries, Tester, Transaction,
};
use handfast_chaos::servers::Postgres as Server;

use crate::rig::{database, number};

#[derive(Clone)]
struct App {
    db: Postgres,
    mq: Broker,
}

async fn bill(tx: &Transaction, app: App, amount: Received<i32>) -> Result<(), Fault> {
    let note = format!(
        "{} seen {} attempt {}",
        *amount,
        amount.redeliveries(),
        amount.attempt()
    );
    tx.enlist(&app.mq)
        .await?
        .send("billed", Message::text(note))
        .await?;
    let insert = sqlx::query("insert into bills values ($1)").bind(*amount);
    insert.execute(&mut *tx.enlist(&app.db).await?).await?;
    Ok(())
}

#[tokio::test]
async fn a_handler_is_tested_with_no_broker_and_no_prepared_transactions() {
    let server = Server::builder()
        .set("max_prepared_transactions", 0)
        .set("fsync", "off");
    let server = server.start().await.unwrap();
    let pool = PgPool::connect(&server.url()).await.unwrap();
    let table = sqlx::raw_sql("create table bills (amount int check (amount > 0))");
    table.execute(&pool).await.unwrap();
    let tester = Tester::new(&pool);
    let app = App {
        db: tester.database(),
        mq: tester.broker(),
    };

    for (tester, expected) in [
        (tester.clone(), "5 seen 0 attempt 1"),
        (
            tester
                .clone()
                .redeliveries(Redeliveries::Count(3))
                .attempt(2),
            "5 seen 3 attempt 2",
        ),
        (
            tester.clone().redeliveries(Redeliveries::Unknown),
            "5 seen -1 attempt 1",
        ),
    ] {
        let tested = tester.deliver(app.clone(), bill, number(5)).await.unwrap();
        tested.outcome.unwrap();
        let [(to, sent)] = &tested.sent[..] else {
            panic!()
        };
        assert_eq!(
            (&*to.to_string(), sent.body.as_text()),
            ("billed", Some(expected))
        );
    }
    for (message, fault) in [
        (number(-5), "check constraint"),
        (Message::text("x"), "Unreadable"),
    ] {
        let tested = tester.deliver(app.clone(), bill, message).await.unwrap();
        assert!(tested.outcome.unwrap_err().to_string().contains(fault));
        assert_eq!(tested.sent, []);
    }
    let count = sqlx::query_scalar::<_, i64>("select count(*) from bills");
    assert_eq!(count.fetch_one(&pool).await.unwrap(), 3);
}

#[tokio::test]
async fn joins_and_batches_are_tested_too() {
    let pool = PgPool::connect(&database().await).await.unwrap();
    let tester = Tester::new(&pool);
    let parts = || {
        [
            number(1).with_document_type("a"),
            number(2).with_document_type("b"),
        ]
    };

    let join = async |_: &Transaction, joined: Joined| {
        Err(format!("{}{}", joined.get::<i32>("a")?, joined.get::<i32>("b")?).into())
    };
    let tested = tester.deliver_join((), join, parts()).await.unwrap();
    assert_eq!(tested.outcome.unwrap_err().message(), "12");

    let batch = async |_: &Transaction, batch: Vec<Received<i32>>| panic!("{}", batch.len());
    let tested = tester.deliver_batch((), batch, parts()).await.unwrap();
    assert_eq!(tested.outcome.unwrap_err().to_string(), "Panic: 2");
}
