//! A shop that ships an order once both the order and its payment have arrived.
//!
//! Run it with `cargo run --example order_processing`. It starts a throw-away Postgres server, and
//! prints some requests to try.
//!
//! - Two HTTP endpoints publish orders and payments.
//! - An All join pairs them, and `ship` takes the item from stock.
//! - If there is none, a catch handler refunds the payment.
//! - If the amounts differ, both messages are dead-lettered, and the shop's error subscriber marks
//!   the order for a person to look at.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use handfast::{
    BoxError, Broker, Condition, Coordinator, ErrorDocument, Failure, Fault, FaultType, Joined,
    Message, Postgres, Received, Resolution, Transaction, Trigger, sqlx,
};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

const SERVICE: &str = "shop";
const ORDERS: &str = "orders.placed";
const PAYMENTS: &str = "payments.received";
const GRACE: Duration = Duration::from_secs(10);

const TABLES: &str = "
    create table orders (id bigint primary key, status text not null);
    create table stock (item text primary key, units int not null);
    insert into stock values ('kettle', 1)";

#[derive(Clone)]
struct Shop {
    coordinator: Coordinator,
    db: Postgres,
    mq: Broker,
}

#[derive(Serialize, Deserialize)]
struct Order {
    id: i64,
    item: String,
    cents: i64,
}

#[derive(Serialize, Deserialize)]
struct Payment {
    order: i64,
    cents: i64,
}

#[derive(Debug, thiserror::Error)]
#[error("no {0} is left")]
struct OutOfStock(String);

async fn place_order(State(shop): State<Shop>, Json(order): Json<Order>) -> StatusCode {
    let placed = shop.coordinator.run(async |tx| {
        let inserted =
            sqlx::query("insert into orders values ($1, 'placed') on conflict do nothing")
                .bind(order.id)
                .execute(&mut *tx.enlist(&shop.db).await?)
                .await?;
        if inserted.rows_affected() == 1 {
            let message = Message::json(&order)?.with_activation(order.id.to_string());
            tx.enlist(&shop.mq).await?.send(ORDERS, message).await?;
        }
        Ok(())
    });
    answer(placed.await)
}

async fn take_payment(State(shop): State<Shop>, Json(payment): Json<Payment>) -> StatusCode {
    let taken = shop.coordinator.run(async |tx| {
        // If the client posts again, the trigger's history knows the id.
        let id = payment.order.to_string();
        let message = Message::json(&payment)?.with_id(&id).with_activation(id);
        Ok(tx.enlist(&shop.mq).await?.send(PAYMENTS, message).await?)
    });
    answer(taken.await)
}

/// Both requests are safe to repeat, so an unknown outcome needs no answer of its own.
fn answer(outcome: Result<(), handfast::Error>) -> StatusCode {
    outcome.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::ACCEPTED)
}

async fn order_status(State(shop): State<Shop>, Path(id): Path<i64>) -> Result<String, StatusCode> {
    sqlx::query_scalar("select status from orders where id = $1")
        .bind(id)
        .fetch_optional(shop.db.pool())
        .await
        .or(Err(StatusCode::SERVICE_UNAVAILABLE))?
        .ok_or(StatusCode::NOT_FOUND)
}

/// Consuming the last message, ending the join, both updates and the send are one transaction.
async fn ship(tx: &Transaction, shop: Shop, paid: Joined) -> Result<(), Fault> {
    let order: Order = paid.get(ORDERS)?;
    let payment: Payment = paid.get(PAYMENTS)?;
    if payment.cents != order.cents {
        let cause = format!("paid {} of {} cents", payment.cents, order.cents);
        return Err(Fault::new("WrongAmount", cause));
    }
    sqlx::query("update stock set units = units - 1 where item = $1 and units > 0 returning units")
        .bind(&order.item)
        .fetch_optional(&mut *tx.enlist(&shop.db).await?)
        .await?
        .ok_or_else(|| OutOfStock(order.item.clone()))?;
    let message = Message::json(&order)?;
    tx.enlist(&shop.mq)
        .await?
        .send("shipments", message)
        .await?;
    set_status(tx, &shop, order.id, "shipped").await
}

/// This runs in a fresh transaction, after that of `ship` has rolled back.
async fn refund(tx: &Transaction, shop: Shop, failure: Failure) -> Result<Resolution, Fault> {
    let payment: Payment = failure.joined().get(PAYMENTS)?;
    let message = Message::json(&payment)?;
    tx.enlist(&shop.mq).await?.send("refunds", message).await?;
    let status = format!("refunded: {}", failure.fault().message());
    set_status(tx, &shop, payment.order, &status).await?;
    Ok(Resolution::Discard)
}

async fn flag(tx: &Transaction, shop: Shop, error: Received<ErrorDocument>) -> Result<(), Fault> {
    let activation = error.message().envelope.activation.as_ref();
    let order = activation.ok_or("the error is about no order")?.parse()?;
    let status = format!("on hold: {}", error.error_text.as_deref().unwrap_or("?"));
    set_status(tx, &shop, order, &status).await
}

async fn set_status(tx: &Transaction, shop: &Shop, order: i64, status: &str) -> Result<(), Fault> {
    sqlx::query("update orders set status = $2 where id = $1")
        .bind(order)
        .bind(status)
        .execute(&mut *tx.enlist(&shop.db).await?)
        .await?;
    Ok(())
}

async fn serve(
    listener: TcpListener,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Result<(), BoxError> {
    let server = handfast_chaos::servers::Postgres::start().await?;
    let db = Postgres::open("db", &server.url())?;
    // With an activemq:// or artemis:// URL here, nothing else changes.
    let mq = Broker::open("mq", &server.fresh_database().await?)?;
    sqlx::raw_sql(TABLES).execute(db.pool()).await?;
    let coordinator = Coordinator::builder(SERVICE, &server.url())
        .register(&db)
        .register(&mq)
        .start()
        .await?;
    let shop = Shop {
        coordinator,
        db,
        mq,
    };

    let shipping = Trigger::new("shipping")
        .state(shop.clone())
        .from(&shop.mq, ORDERS)
        .from(&shop.mq, PAYMENTS)
        .concurrency(4)
        .deduplicate(Duration::from_secs(24 * 3600))
        .when(Condition::all("paid", [ORDERS, PAYMENTS]), ship)
        .catch(FaultType::of::<OutOfStock>(), refund)
        .start_conditions(&shop.coordinator)
        .await?;
    let errors = Trigger::new("errors")
        .state(shop.clone())
        .from_errors(&shop.mq, SERVICE)
        .start(&shop.coordinator, flag)
        .await?;

    let routes = Router::new()
        .route("/orders", post(place_order))
        .route("/orders/{id}", get(order_status))
        .route("/payments", post(take_payment))
        .with_state(shop.clone());
    axum::serve(listener, routes)
        .with_graceful_shutdown(stop)
        .await?;

    shipping.shutdown(GRACE).await?;
    errors.shutdown(GRACE).await?;
    shop.coordinator.shutdown(GRACE).await;
    shop.mq.close().await;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_env_filter("warn").init();
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let shop = listener.local_addr()?;
    println!(
        r#"One kettle is in stock. Try these, then again with another id or amount. Ctrl-C stops.

curl --json '{{"id": 1, "item": "kettle", "cents": 4200}}' {shop}/orders
curl --json '{{"order": 1, "cents": 4200}}' {shop}/payments
curl {shop}/orders/1"#
    );
    serve(listener, async { drop(tokio::signal::ctrl_c().await) }).await
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use handfast_chaos::eventually;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    async fn request(shop: SocketAddr, line: &str, json: &str) -> String {
        let mut stream = tokio::net::TcpStream::connect(shop).await.unwrap();
        let headers = format!(
            "content-type: application/json\r\ncontent-length: {}",
            json.len()
        );
        let request = format!("{line} HTTP/1.0\r\n{headers}\r\n\r\n{json}");
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        response
    }

    #[tokio::test]
    async fn orders_are_shipped_refunded_or_held() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let shop = listener.local_addr().unwrap();
        let client = async move {
            for (id, cents, status) in [
                (1, 4200, "shipped"),
                (2, 4200, "refunded: no kettle is left"),
                (3, 42, "on hold: paid 42 of 4200 cents"),
            ] {
                let order = format!(r#"{{"id": {id}, "item": "kettle", "cents": 4200}}"#);
                let payment = format!(r#"{{"order": {id}, "cents": {cents}}}"#);
                request(shop, "POST /orders", &order).await;
                request(shop, "POST /payments", &payment).await;
                let look = format!("GET /orders/{id}");
                eventually(status, || async {
                    request(shop, &look, "").await.ends_with(status)
                })
                .await;
            }
        };
        let client = tokio::spawn(client);
        let (finished, outcome) = tokio::sync::oneshot::channel();
        let stop = async move { drop(finished.send(client.await)) };
        super::serve(listener, stop).await.unwrap();
        outcome.await.unwrap().unwrap();
    }
}
