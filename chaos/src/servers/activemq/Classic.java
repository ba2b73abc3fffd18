import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.BrokerFilter;
import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ConsumerBrokerExchange;
import org.apache.activemq.broker.ProducerBrokerExchange;
import org.apache.activemq.broker.TransactionBroker;
import org.apache.activemq.broker.region.Subscription;
import org.apache.activemq.broker.region.policy.PolicyEntry;
import org.apache.activemq.broker.region.policy.PolicyMap;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ConnectionInfo;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.command.TransactionId;
import org.apache.activemq.store.kahadb.KahaDBPersistenceAdapter;
import org.apache.activemq.transaction.Synchronization;

/** ActiveMQ Classic on KahaDB. The Rust module beside this file describes its special queues. */
public final class Classic {
    private Classic() {}

    /** Takes the plain port and then, if TLS is wanted, a TLS port and a mutual TLS port. */
    public static void main(String[] ports) throws Exception {
        BrokerService broker = new BrokerService();
        broker.setBrokerName(System.getenv("BROKER_NAME"));
        broker.setDataDirectory("data");
        ((KahaDBPersistenceAdapter) broker.getPersistenceAdapter()).setIndexDirectory(new File("index"));
        broker.setUseJmx(false);
        broker.getSystemUsage().getMemoryUsage().setPercentOfJvmHeap(70);
        broker.getSystemUsage().getStoreUsage().setLimit(4L << 30);
        broker.getSystemUsage().getTempUsage().setLimit(1L << 30);
        broker.setDestinationPolicy(policies());

        broker.setPlugins(new BrokerPlugin[] {Refusals::new});

        String options = "?wireFormat.maxFrameSize=10485760";
        broker.addConnector("tcp://127.0.0.1:" + ports[0] + options);
        if (ports.length > 1) {
            broker.addConnector("ssl://127.0.0.1:" + ports[1] + options);
            broker.addConnector("ssl://127.0.0.1:" + ports[2] + options + "&needClientAuth=true");
        }
        broker.start();
        Files.writeString(Path.of("ready"), "");
        broker.waitUntilStopped();
    }

    private static PolicyMap policies() {
        PolicyEntry usual = new PolicyEntry();
        usual.setPrioritizedMessages(true);
        PolicyEntry small = new PolicyEntry();
        small.setMemoryLimit(100_000);
        PolicyMap policies = new PolicyMap();
        policies.setDefaultEntry(usual);
        policies.put(new ActiveMQQueue("blocking.>"), small);
        return policies;
    }

    private static final class Refusals extends BrokerFilter {
        private final AtomicInteger acks = new AtomicInteger();
        private final Set<TransactionId> balking = ConcurrentHashMap.newKeySet();
        private final Set<TransactionId> lingering = ConcurrentHashMap.newKeySet();
        private final Set<TransactionId> committing = ConcurrentHashMap.newKeySet();

        Refusals(Broker next) {
            super(next);
        }

        @Override
        public void addConnection(ConnectionContext context, ConnectionInfo info) throws Exception {
            if (!System.getenv("BROKER_PASSWORD").equals(info.getPassword())) {
                throw new SecurityException("User name [" + info.getUserName() + "] or password is invalid.");
            }
            super.addConnection(context, info);
        }

        @Override
        public void send(ProducerBrokerExchange exchange, Message message) throws Exception {
            if (message.getDestination().getPhysicalName().startsWith("forbidden.")) {
                throw new SecurityException("not authorized to write to " + message.getDestination());
            }
            if (message.getDestination().getPhysicalName().startsWith("balky.")) {
                balking.add(message.getTransactionId());
            }
            if (message.getDestination().getPhysicalName().startsWith("lingering.")) {
                lingering.add(message.getTransactionId());
            }
            super.send(exchange, message);
        }

        @Override
        public void commitTransaction(ConnectionContext context, TransactionId id, boolean onePhase) throws Exception {
            if (balking.remove(id)) {
                throw new UnsupportedOperationException("this commit is refused");
            }
            if (!lingering.contains(id)) {
                super.commitTransaction(context, id, onePhase);
                return;
            }
            if (!committing.add(id)) {
                throw new UnsupportedOperationException("two commits of one branch overlap");
            }
            try {
                Thread.sleep(500);
                super.commitTransaction(context, id, onePhase);
            } finally {
                committing.remove(id);
            }
        }

        @Override
        public void acknowledge(ConsumerBrokerExchange exchange, MessageAck ack) throws Exception {
            boolean isFickle = ack.getDestination().getPhysicalName().startsWith("fickle.");
            if (isFickle && ack.isInTransaction() && acks.incrementAndGet() % 2 == 0) {
                throw new SecurityException("this acknowledgement is refused");
            }
            super.acknowledge(exchange, ack);
            if (ack.getDestination().getPhysicalName().startsWith("sluggish.") && ack.isInTransaction()) {
                // After a rollback these run last first, so this comes before the message's return.
                TransactionBroker branches = (TransactionBroker) getAdaptor(TransactionBroker.class);
                var branch = branches.getTransaction(exchange.getConnectionContext(), ack.getTransactionId(), false);
                branch.addSynchronization(new Synchronization() {
                    @Override
                    public void afterRollback() throws InterruptedException {
                        Thread.sleep(500);
                    }
                });
            }
        }

        @Override
        public Subscription addConsumer(ConnectionContext context, ConsumerInfo info) throws Exception {
            boolean isAdvisory = info.getDestination().getPhysicalName().startsWith("ActiveMQ.Advisory.");
            if (isAdvisory && "guest".equals(context.getUserName())) {
                throw new SecurityException("not authorized to read from " + info.getDestination());
            }
            return super.addConsumer(context, info);
        }
    }
}
