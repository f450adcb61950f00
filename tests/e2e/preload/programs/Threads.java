import java.util.stream.LongStream;
import java.util.zip.CRC32;

/** Loads the driver and the JVM's own native libraries, and lets the JVM handle a fault and a fork. */
public class Threads {
    public static void main(String[] arguments) throws Exception {
        System.load(arguments[0]);
        CRC32 sum = new CRC32();
        sum.update(Long.toString(LongStream.range(0, 100000).parallel().sum()).getBytes());
        System.out.println(sum.getValue());
        try {
            System.out.println(System.getProperty("unset").length());
        } catch (NullPointerException expected) {
            System.out.println("child: " + new ProcessBuilder("false").start().waitFor());
        }
    }
}
