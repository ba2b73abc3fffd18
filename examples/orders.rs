//! Places an order and announces it in one transaction, then consumes the announcement in another.
//!
//! Run it with `cargo run --example orders`. It starts a throw-away Postgres server.

use std::time::Duration;

use handfast::{BoxError, Broker, Coordinator, Message, Postgres, sqlx};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Order {
    id: i32,
    cents: i64,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = handfast_chaos::servers::Postgres::start().await?;
    let (shop_url, mq_url) = (
        server.fresh_database().await?,
        server.fresh_database().await?,
    );

    let shop = Postgres::open("shop", &shop_url)?;
    let mq = Broker::open("mq", &mq_url)?;
    let coordinator = Coordinator::builder("shop", &shop_url)
        .register(&shop)
        .register(&mq)
        .start()
        .await?;
    sqlx::query(
        "create table orders (id int primary key, cents bigint, is_billed bool default false)",
    )
    .execute(shop.pool())
    .await?;

    // The second try breaks the primary key, so its message is never sent.
    let order = Order { id: 1, cents: 4200 };
    for _ in 0..2 {
        let placed = coordinator.run(async |tx| {
            tx.enlist(&mq)
                .await?
                .send("orders.placed", Message::json(&order)?)
                .await?;
            sqlx::query("insert into orders values ($1, $2)")
                .bind(order.id)
                .bind(order.cents)
                .execute(&mut *tx.enlist(&shop).await?)
                .await?;
            Ok(())
        });
        match placed.await {
            Ok(()) => println!("placed order {}", order.id),
            Err(error) => println!("{error}"),
        }
    }

    let mut consumer = mq.consume("orders.placed").await?;
    while !consumer.is_drained().await? {
        let delivery = consumer.receive().await?;
        let order: Order = delivery.parse_json()?;
        let tx = coordinator.begin()?;
        tx.enlist(&mq).await?.acknowledge(&delivery).await?;
        sqlx::query("update orders set is_billed = true where id = $1")
            .bind(order.id)
            .execute(&mut *tx.enlist(&shop).await?)
            .await?;
        tx.after_commit(async move { println!("billed order {}", order.id) });
        tx.commit().await?;
    }

    coordinator.shutdown(Duration::from_secs(10)).await;
    mq.close().await;
    Ok(())
}

#[test]
fn runs() -> Result<(), BoxError> {
    main()
}
