//! Both roles against rdma-core's own programs. Each test has a port of its own.

use futures::join;
use rdma_async::{Connection, DatagramSocket, Listener};

use crate::imitation::needs;
use crate::support::*;

async fn our_rping(arguments: &str) -> Result<u64, String> {
    crate::rping::rping(arguments.split(' ').map(String::from)).await.map_err(|error| error.to_string())
}

#[test]
fn rping_in_both_roles() {
    needs!(Kernel, AtomicRight);
    for (port, ip, size) in [(7201, host(), 64), (7202, host_v6(), 65535)] {
        let common = format!("-a {ip} -p {port} -C 5 -S {size} -V");
        run(async {
            let stock = Program::line(&format!("rping -s -v {common}")).listening().await;
            let output = blocking::unblock(|| stock.succeeds());
            assert_eq!(our_rping(&format!("-c {common}")).await, Ok(5));
            assert!(output.await.contains("rdma-ping-4: EFG"));

            // Ours binds in its first poll.
            let stock = async { Program::line(&format!("rping -c {common}")).finishes().await };
            let arguments = format!("-s {common}");
            let (served, output) = join!(our_rping(&arguments), stock);
            assert_eq!((served, output.contains("mismatch")), (Ok(5), false));
        });
    }
}

#[test]
fn rping_explains_bad_arguments() {
    for (arguments, hint) in
        [("-V", "usage"), ("-c", "-a"), ("-s -S 1", "23"), ("-s -p x", "-p"), ("-x", "-x")]
    {
        let error = run(our_rping(arguments)).unwrap_err();
        assert!(error.contains(hint), "{error}");
    }
}

#[test]
fn we_are_a_client_of_rdma_server() {
    needs!(Kernel, AtomicRight);
    run(async {
        let stock = Program::line(&format!("rdma_server -s {} -p 7471", host())).listening().await;
        let server = Connection::connect_with((host(), 7471), &options()).await.unwrap();
        // It may disconnect before its device acknowledges.
        assert_eq!(join!(server.send(&[1; 16]), server.recv()).1.unwrap().len(), 16);
        assert!(stock.finishes().await.contains("end 0"));
    });
}

#[test]
fn we_are_a_server_of_rdma_client() {
    needs!(Kernel, AtomicRight);
    run(async {
        let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
        let stock = Program::line(&format!("rdma_client -s {} -p {}", host(), listener.local_addr().port()));
        let (client, _) = listener.accept().await.unwrap();
        let message = client.recv().await.unwrap();
        assert_eq!(message.len(), 16);
        assert!(join!(client.send(message.into_buffer()), stock.finishes()).1.contains("end 0"));
    });
}

/// udaddy's immediate is its queue pair's number in network byte order, and it replies to that.
#[test]
fn udaddy_in_both_roles() {
    needs!(Kernel, Ud);
    const PORT: u16 = 7174;
    run(async {
        let stock = Program::line(&format!("udaddy -b {}", host())).listening().await;
        let client = DatagramSocket::unbound(&options()).unwrap();
        let server = client.lookup((host(), PORT)).await.unwrap();
        let number = client.endpoint().unwrap().queue_pair.get();
        for _ in 0..10 {
            client.send_to(&[0; 100], &server).immediate(number).await.unwrap();
        }
        for _ in 0..10 {
            assert_eq!(client.recv_from().await.unwrap().0.len(), 100);
        }
        stock.finishes().await;

        let server = DatagramSocket::bind((host(), PORT)).await.unwrap();
        let stock = Program::line(&format!("udaddy -s {}", host()));
        for _ in 0..10 {
            let (message, sender) = server.recv_from().await.unwrap();
            assert_eq!((message.len(), message.immediate()), (100, Some(sender.queue_pair.get())));
            server.send_to(message.into_buffer(), &server.destination(&sender).await.unwrap()).await.unwrap();
        }
        stock.finishes().await;
    });
}
