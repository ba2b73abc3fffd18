import jakarta.jms.BytesMessage;
import jakarta.jms.Connection;
import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageProducer;
import jakarta.jms.ObjectMessage;
import jakarta.jms.Session;
import jakarta.jms.StreamMessage;
import jakarta.jms.TextMessage;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Enumeration;
import java.util.List;
import org.apache.activemq.ActiveMQConnectionFactory;

/** Apache's JMS client at the other end. It sends a catalogue, or checks that it came back. */
public final class Peer {
    private static final String TRICKY = "za\u017c\u00f3\u0142\u0107 \0 \ud83e\udd80";
    private static final long PATIENCE = 120_000;

    private Peer() {}

    /** Takes send or check, the port, the password, the queues' prefix and whether it is Artemis. */
    public static void main(String[] args) throws JMSException {
        // Outside text bodies and headers, Artemis and this client garble each other's emoji and NUL.
        String value = Boolean.parseBoolean(args[4]) ? TRICKY.substring(0, 6) : TRICKY;
        for (boolean compress : new boolean[] {false, true}) {
            ActiveMQConnectionFactory factory = new ActiveMQConnectionFactory("tcp://127.0.0.1:" + args[1]);
            factory.setUseCompression(compress);
            factory.setTrustedPackages(List.of("java.lang"));
            Connection connection = factory.createConnection("admin", args[2]);
            try {
                connection.start();
                Session session = connection.createSession(true, Session.SESSION_TRANSACTED);
                String prefix = args[3] + "." + compress;
                if (args[0].equals("send")) {
                    send(session, prefix, value);
                } else {
                    check(session, prefix, value);
                }
            } finally {
                connection.close();
            }
        }
    }

    private static void send(Session session, String prefix, String value) throws JMSException {
        MessageProducer producer = session.createProducer(session.createQueue(prefix + ".from-java"));
        for (Message message : catalogue(session, value)) {
            producer.send(message, DeliveryMode.PERSISTENT, 7, 0);
        }
        var again = session.createQueue(prefix + ".again");
        session.createProducer(again).send(session.createTextMessage("again"));
        session.commit();
        // Closing the connection without a commit makes this a delivery that failed.
        expect("first delivery", false, session.createConsumer(again).receive(PATIENCE).getJMSRedelivered());
    }

    private static void check(Session session, String prefix, String value) throws JMSException {
        MessageConsumer consumer = session.createConsumer(session.createQueue(prefix + ".to-java"));
        for (Message expected : catalogue(session, value)) {
            Message actual = consumer.receive(PATIENCE);
            expect("body", body(expected), body(actual));
            expect("correlation id", expected.getJMSCorrelationID(), actual.getJMSCorrelationID());
            expect("type", expected.getJMSType(), actual.getJMSType());
            expect("reply to", expected.getJMSReplyTo(), actual.getJMSReplyTo());
            expect("priority", 7, actual.getJMSPriority());
            expect("persistence", DeliveryMode.PERSISTENT, actual.getJMSDeliveryMode());
            expect("delivery count", 1, actual.getIntProperty("JMSXDeliveryCount"));
            expect("group", expected.getStringProperty("JMSXGroupID"), actual.getStringProperty("JMSXGroupID"));
            for (String name : names(expected.getPropertyNames())) {
                expect(name, expected.getObjectProperty(name), actual.getObjectProperty(name));
            }
        }
        Message again = session.createConsumer(session.createQueue(prefix + ".again")).receive(PATIENCE);
        expect("redelivered", true, again.getJMSRedelivered());
        expect("delivery count", 3, again.getIntProperty("JMSXDeliveryCount"));
        session.commit();
    }

    /** The same as the catalogue in interop.rs. */
    private static List<Message> catalogue(Session session, String value) throws JMSException {
        Message headers = session.createTextMessage(TRICKY);
        headers.setJMSCorrelationID(TRICKY);
        headers.setJMSType("Order");
        headers.setJMSReplyTo(session.createTopic("replies"));
        headers.setStringProperty("JMSXGroupID", "group");
        headers.setStringProperty("uuid", "order-1");
        headers.setLongProperty("eventID", 42);
        headers.setStringProperty("pubId", "shop");
        headers.setStringProperty("errorsTo", "support");
        headers.setStringProperty("activation", "checkout");
        headers.setIntProperty("tag", 5);
        MapMessage map = session.createMapMessage();
        Object[][] values = {
            {"bool", true}, {"byte", (byte) -8}, {"short", (short) -16}, {"int", -32}, {"long", Long.MIN_VALUE},
            {"float", 0.1f}, {"double", 0.1}, {"string", value}, {"big", value.repeat(12_000)}, {"null", null},
        };
        for (Object[] entry : values) {
            headers.setObjectProperty((String) entry[0], entry[1]);
            map.setObject((String) entry[0], entry[1]);
        }
        map.setChar("char", '\u017c');
        map.setBytes("bytes", new byte[] {0, -1});

        BytesMessage large = session.createBytesMessage();
        byte[] bytes = new byte[5 << 20];
        for (int i = 0; i < bytes.length; i++) {
            bytes[i] = (byte) (i % 251);
        }
        large.writeBytes(bytes);
        StreamMessage stream = session.createStreamMessage();
        stream.writeInt(1);
        stream.writeString("two");
        return List.of(
                headers, map, large, session.createTextMessage("x".repeat(5 << 20)),
                session.createMessage(), session.createTextMessage(""), session.createBytesMessage(),
                session.createMapMessage(), session.createObjectMessage("object"), stream);
    }

    private static List<Object> body(Message message) throws JMSException {
        List<Object> parts = new ArrayList<>();
        if (message instanceof TextMessage text) {
            parts.addAll(List.of("text", text.getText()));
        } else if (message instanceof BytesMessage binary) {
            binary.reset();
            byte[] bytes = new byte[(int) binary.getBodyLength()];
            binary.readBytes(bytes);
            parts.addAll(List.of("bytes", bytes.length, Arrays.hashCode(bytes)));
        } else if (message instanceof MapMessage map) {
            parts.add("map");
            for (String name : names(map.getMapNames())) {
                Object value = map.getObject(name);
                parts.addAll(Arrays.asList(name, value instanceof byte[] bytes ? Arrays.toString(bytes) : value));
            }
        } else if (message instanceof ObjectMessage object) {
            parts.addAll(List.of("object", object.getObject()));
        } else if (message instanceof StreamMessage stream) {
            stream.reset();
            parts.addAll(List.of("stream", stream.readInt(), stream.readString()));
        }
        return parts;
    }

    private static List<String> names(Enumeration<?> names) {
        return Collections.list(names).stream().map(Object::toString).sorted().toList();
    }

    private static void expect(String what, Object expected, Object actual) {
        if (!java.util.Objects.equals(expected, actual)) {
            throw new AssertionError(String.format("%s: expected %.300s, got %.300s", what, expected, actual));
        }
    }
}
