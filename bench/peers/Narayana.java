import com.arjuna.ats.arjuna.common.ObjectStoreEnvironmentBean;
import com.arjuna.ats.arjuna.common.arjPropertyManager;
import com.arjuna.ats.internal.arjuna.objectstore.hornetq.HornetqJournalEnvironmentBean;
import com.arjuna.ats.internal.arjuna.objectstore.hornetq.HornetqObjectStoreAdaptor;
import com.arjuna.ats.internal.arjuna.objectstore.jdbc.JDBCStore;
import com.arjuna.ats.jta.common.jtaPropertyManager;
import com.arjuna.ats.jta.resources.LastResourceCommitOptimisation;
import com.arjuna.common.internal.util.propertyservice.BeanPopulator;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageProducer;
import jakarta.jms.TextMessage;
import jakarta.jms.XAConnection;
import jakarta.jms.XAConnectionFactory;
import jakarta.jms.XASession;
import jakarta.transaction.TransactionManager;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.reflect.InvocationHandler;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Proxy;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import javax.sql.DataSource;
import javax.transaction.xa.XAResource;
import org.apache.activemq.ActiveMQXAConnectionFactory;
import org.jboss.tm.ConnectableResource;
import org.jboss.tm.XAResourceWrapper;
import org.postgresql.xa.PGXADataSource;

/**
 * The benchmark's peer: the relay on Narayana, with no container. Each worker holds its own XA
 * session and database connection. contender.rs describes the lines that it reads and writes.
 */
public final class Narayana {
    private static final String CMR_NAME = "orders";
    private static final long RECEIVE_MILLIS = 50;
    private static boolean usesCmr;

    private Narayana() {}

    /** Takes the options joined by "+", a folder for the journal, and the JDBC URL of the log. */
    public static void main(String[] args) throws Exception {
        configure(Set.of(args[0].split("\\+")), args[1], args[2]);
        BufferedReader jobs = new BufferedReader(new InputStreamReader(System.in));
        for (String line = jobs.readLine(); line != null; line = jobs.readLine()) {
            System.out.println("done" + run(Job.parse(line.split(" "))));
        }
        System.exit(0);
    }

    private static void configure(Set<String> options, String folder, String logUrl) {
        arjPropertyManager.getCoordinatorEnvironmentBean().setTransactionStatusManagerEnable(false);
        arjPropertyManager.getCoordinatorEnvironmentBean().setAsyncPrepare(options.contains("async"));
        ObjectStoreEnvironmentBean store = BeanPopulator.getDefaultInstance(ObjectStoreEnvironmentBean.class);
        store.setObjectStoreDir(folder);
        if (options.contains("jdbc")) {
            store.setObjectStoreType(JDBCStore.class.getName());
            store.setJdbcDataSource(connectionPerThread(logUrl));
        } else if (options.contains("journal")) {
            store.setObjectStoreType(HornetqObjectStoreAdaptor.class.getName());
            HornetqJournalEnvironmentBean journal =
                    BeanPopulator.getDefaultInstance(HornetqJournalEnvironmentBean.class);
            journal.setStoreDir(folder);
            journal.setBufferFlushesPerSecond(20_000);
            journal.setSyncDeletes(false);
            journal.setAsyncIO(false);
        }
        usesCmr = options.contains("cmr");
        if (usesCmr) {
            jtaPropertyManager.getJTAEnvironmentBean().setCommitMarkableResourceJNDINames(List.of(CMR_NAME));
            // This spares Narayana the cleaning of its marker table, which a deployment would do.
            jtaPropertyManager.getJTAEnvironmentBean()
                    .setNotifyCommitMarkableResourceRecoveryModuleOfCompleteBranches(false);
        }
    }

    private record Job(String broker, String database, String from, String to, int messages, int workers, int batch) {
        static Job parse(String[] words) {
            return new Job(words[0], words[1], words[2], words[3],
                    Integer.parseInt(words[4]), Integer.parseInt(words[5]), Integer.parseInt(words[6]));
        }

        XAConnection connect() throws Exception {
            java.net.URI url = java.net.URI.create(broker);
            String address = "tcp://" + url.getHost() + ":" + url.getPort();
            int prefetch = Math.max(32, 3 * batch);
            XAConnectionFactory factory = url.getScheme().equals("artemis")
                    ? new org.apache.activemq.artemis.jms.client.ActiveMQXAConnectionFactory(
                            address + "?consumerWindowSize=" + 1024 * prefetch)
                    : new ActiveMQXAConnectionFactory(
                            address + "?jms.watchTopicAdvisories=false&jms.prefetchPolicy.all=" + prefetch);
            String[] login = url.getUserInfo().split(":");
            return factory.createXAConnection(login[0], login[1]);
        }
    }

    /** Returns each transaction's duration in microseconds, with a space before each. */
    private static String run(Job job) throws Exception {
        AtomicInteger left = new AtomicInteger(job.messages());
        List<Callable<String>> workers = new ArrayList<>();
        for (int worker = 0; worker < job.workers(); worker++) {
            workers.add(() -> work(job, left));
        }
        ExecutorService threads = Executors.newFixedThreadPool(job.workers());
        StringBuilder durations = new StringBuilder();
        for (Future<String> worker : threads.invokeAll(workers)) {
            durations.append(worker.get());
        }
        threads.shutdown();
        return durations.toString();
    }

    private static String work(Job job, AtomicInteger left) throws Exception {
        TransactionManager manager = com.arjuna.ats.jta.TransactionManager.transactionManager();
        PGXADataSource source = new PGXADataSource();
        source.setUrl(job.database());
        javax.sql.XAConnection xa = usesCmr ? null : source.getXAConnection();
        StringBuilder durations = new StringBuilder();
        try (XAConnection jms = job.connect();
                Connection db = usesCmr ? DriverManager.getConnection(job.database()) : xa.getConnection();
                PreparedStatement insert = db.prepareStatement("insert into relayed (body) values (?)")) {
            XAResource rows = usesCmr ? commitMarkable(db) : xa.getXAResource();
            XASession session = jms.createXASession();
            MessageConsumer consumer = session.createConsumer(session.createQueue(job.from()));
            MessageProducer producer = session.createProducer(session.createQueue(job.to()));
            jms.start();
            while (left.get() > 0) {
                long began = System.nanoTime();
                manager.begin();
                manager.getTransaction().enlistResource(session.getXAResource());
                Message message = consumer.receive(RECEIVE_MILLIS);
                if (message == null) {
                    manager.rollback();
                    continue;
                }
                manager.getTransaction().enlistResource(rows);
                int taken = 0;
                for (; message != null; message = ++taken < job.batch() ? consumer.receiveNoWait() : null) {
                    String body = ((TextMessage) message).getText();
                    producer.send(session.createTextMessage(body));
                    insert.setString(1, body);
                    insert.addBatch();
                }
                insert.executeBatch();
                manager.commit();
                left.addAndGet(-taken);
                durations.append(' ').append((System.nanoTime() - began) / 1000);
            }
        } finally {
            if (xa != null) {
                xa.close();
            }
        }
        return durations.toString();
    }

    /** A local transaction, dressed as Narayana's safe last resource. */
    private static XAResource commitMarkable(Connection db) throws SQLException {
        db.setAutoCommit(false);
        Connection lent = unclosable(db);
        InvocationHandler calls = (self, method, arguments) -> switch (method.getName()) {
            case "commit" -> {
                db.commit();
                yield null;
            }
            case "rollback" -> {
                db.rollback();
                yield null;
            }
            case "getConnection" -> lent;
            case "getResource" -> self;
            case "getJndiName", "getProductName", "getProductVersion", "toString" -> CMR_NAME;
            case "isSameRM", "equals" -> self == arguments[0];
            case "hashCode" -> System.identityHashCode(self);
            case "setTransactionTimeout" -> false;
            case "prepare", "getTransactionTimeout" -> 0;
            default -> null;
        };
        return (XAResource) proxy(
                calls, LastResourceCommitOptimisation.class, ConnectableResource.class, XAResourceWrapper.class);
    }

    /** The cheapest pool there is. */
    private static DataSource connectionPerThread(String url) {
        ThreadLocal<Connection> own = new ThreadLocal<>();
        InvocationHandler calls = (self, method, arguments) -> {
            if (!method.getName().equals("getConnection")) {
                return method.invoke(own, arguments);
            }
            if (own.get() == null) {
                own.set(unclosable(DriverManager.getConnection(url)));
            }
            return own.get();
        };
        return (DataSource) proxy(calls, DataSource.class);
    }

    private static Connection unclosable(Connection connection) {
        InvocationHandler calls = (self, method, arguments) -> {
            try {
                return method.getName().equals("close") ? null : method.invoke(connection, arguments);
            } catch (InvocationTargetException failure) {
                throw failure.getCause();
            }
        };
        return (Connection) proxy(calls, Connection.class);
    }

    private static Object proxy(InvocationHandler calls, Class<?>... interfaces) {
        return Proxy.newProxyInstance(Narayana.class.getClassLoader(), interfaces, calls);
    }
}
