import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Set;
import org.apache.activemq.artemis.api.core.QueueConfiguration;
import org.apache.activemq.artemis.api.core.RoutingType;
import org.apache.activemq.artemis.api.core.SimpleString;
import org.apache.activemq.artemis.core.config.Configuration;
import org.apache.activemq.artemis.core.config.impl.ConfigurationImpl;
import org.apache.activemq.artemis.core.security.CheckType;
import org.apache.activemq.artemis.core.security.Role;
import org.apache.activemq.artemis.core.server.ActiveMQServer;
import org.apache.activemq.artemis.core.server.ActiveMQServers;
import org.apache.activemq.artemis.core.server.JournalType;
import org.apache.activemq.artemis.core.settings.impl.AddressFullMessagePolicy;
import org.apache.activemq.artemis.core.settings.impl.AddressSettings;
import org.apache.activemq.artemis.spi.core.security.ActiveMQSecurityManager;

/** ActiveMQ Artemis. The Rust module beside this file describes its special queues. */
public final class Artemis {
    private Artemis() {}

    /** Takes the plain port and then, if TLS is wanted, a TLS port and a mutual TLS port. */
    public static void main(String[] ports) throws Exception {
        Configuration config = new ConfigurationImpl()
                .setName(System.getenv("BROKER_NAME"))
                .setJournalType(JournalType.NIO)
                .setJournalBufferTimeout_NIO(Integer.getInteger("journalBufferTimeout", 500_000))
                .setJMXManagementEnabled(false)
                .setCriticalAnalyzer(false)
                .setMaxDiskUsage(-1)
                .setTransactionTimeout(Long.getLong("transactionTimeout", 300_000))
                .addQueueConfiguration(QueueConfiguration.of("DLQ").setRoutingType(RoutingType.ANYCAST))
                .addAddressSetting("#", usual())
                .addAddressSetting("full.#", small(AddressFullMessagePolicy.FAIL))
                .addAddressSetting("blocking.#", small(AddressFullMessagePolicy.BLOCK));
        config.putSecurityRoles("#", rights(true));
        config.putSecurityRoles("forbidden.#", rights(false));

        String options = "?supportAdvisory=false";
        config.addAcceptorConfiguration("plain", "tcp://127.0.0.1:" + ports[0] + options);
        if (ports.length > 1) {
            options += ";sslEnabled=true;keyStorePath=tls.p12;keyStorePassword=private"
                    + ";trustStorePath=tls.p12;trustStorePassword=private";
            config.addAcceptorConfiguration("tls", "tcp://127.0.0.1:" + ports[1] + options);
            config.addAcceptorConfiguration(
                    "mutual", "tcp://127.0.0.1:" + ports[2] + options + ";needClientAuth=true");
        }
        ActiveMQServer server = ActiveMQServers.newActiveMQServer(config, null, new Logins());
        server.start();
        if (!server.isActive()) {
            System.exit(1);
        }
        Runtime.getRuntime().addShutdownHook(new Thread(() -> stop(server)));
        Files.writeString(Path.of("ready"), "");
        for (Path order = Path.of("order"); ; Thread.sleep(100)) {
            if (Files.exists(order)) {
                obey(server, Files.readString(order).split(" "));
                Files.delete(order);
            }
        }
    }

    /** What an operator would do in the console. */
    private static void obey(ActiveMQServer server, String[] order) throws Exception {
        if (order[0].equals("delete")) {
            server.destroyQueue(SimpleString.of(order[1]));
            return;
        }
        for (String line : server.getActiveMQServerControl().listPreparedTransactions()) {
            String xid = line.split("base64: ")[1].split(" ")[0];
            server.getActiveMQServerControl().rollbackPreparedTransaction(xid);
        }
    }

    private static void stop(ActiveMQServer server) {
        try {
            server.stop();
        } catch (Exception failure) {
            throw new IllegalStateException(failure);
        }
    }

    /** As in the broker.xml that `artemis create` writes. */
    private static AddressSettings usual() {
        return new AddressSettings()
                .setDeadLetterAddress(SimpleString.of("DLQ"))
                .setAutoDeleteQueues(false)
                .setAutoDeleteAddresses(false);
    }

    private static AddressSettings small(AddressFullMessagePolicy policy) {
        return usual().setMaxSizeBytes(100_000).setPageSizeBytes(50_000).setAddressFullMessagePolicy(policy);
    }

    private static Set<Role> rights(boolean send) {
        return Set.of(new Role("all", send, true, true, true, true, true, true, true, true, true, true, true));
    }

    private static final class Logins implements ActiveMQSecurityManager {
        @Override
        public boolean validateUser(String user, String password) {
            return user != null && System.getenv("BROKER_PASSWORD").equals(password);
        }

        @Override
        public boolean validateUserAndRole(String user, String password, Set<Role> roles, CheckType check) {
            return validateUser(user, password) && roles.stream().anyMatch(check::hasRole);
        }
    }
}
