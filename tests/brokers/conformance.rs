use handfast::Broker;
use handfast::conformance::check_broker;
use handfast_chaos::servers::ActiveMq;

#[tokio::test]
async fn each_broker_conforms() {
    for url in ActiveMq::shared_urls().await.unwrap() {
        check_broker(|| Broker::open("mq", &url)).await.unwrap();
    }
}

#[tokio::test]
async fn a_user_who_may_not_read_advisories_conforms() {
    let broker = ActiveMq::shared(handfast_chaos::servers::Product::Classic).await;
    let url = broker.unwrap().url().replace("admin:", "guest:");
    check_broker(|| Broker::open("mq", &url)).await.unwrap();
}
