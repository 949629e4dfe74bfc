//! An echo server with a thread for each core, as a storage target would have.
//!
//! Each thread owns a completion queue, a shared receive queue and its clients' queue pairs, so its loop takes
//! no lock. The clients run on the main thread.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use rdma_core_safe::state::Any;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

const THREADS: usize = 2;
const CLIENTS_EACH: usize = 3;
const REQUESTS_EACH: usize = 10;
const RECEIVES: usize = 16;
/// The most buffers that the echoes to one client may hold, so that stalled clients leave some for the others.
const SHARE: usize = RECEIVES / (CLIENTS_EACH + 1);

/// A client's endpoint, and where to send the server's.
type Hello = (Endpoint, Sender<Endpoint>);

fn serve(domain: &ProtectionDomain, port: &Port, hellos: Receiver<Hello>) -> Result<()> {
    let (mut queue, pool) = (OwnedCompletionQueue::new(domain.context())?, BufferPool::new(domain));
    let receives = queue.create_shared_receive_queue::<Rc>(domain, RECEIVES, 1)?;
    for _ in 0..RECEIVES {
        queue.post_receive(receives, pool.with_capacity(4096)?, 0)?;
    }

    // A shared receive tells its queue pair by number.
    let mut clients = HashMap::new();
    for (peer, answer) in hellos {
        let key = queue
            .create_queue_pair(QueuePairBuilder::<Rc>::new(domain).send_depth(RECEIVES), Some(receives))?;
        let queue_pair = queue.queue_pair(key)?;
        queue_pair.modify(Transition::reset_to_init(port, Access::empty()))?;
        queue_pair.modify(Transition::init_to_rtr(&peer))?;
        queue_pair.modify(Transition::rtr_to_rts())?;
        answer.send(queue_pair.endpoint()?).expect("the client waits for it");
        clients.insert(key.number(), key);
    }

    let (mut echoes, mut is_armed) = (0, false);
    while echoes < clients.len() * REQUESTS_EACH {
        let count = queue.poll(|queue, completion| {
            let client = clients[&completion.queue_pair()];
            let is_request = completion.operation() == Operation::Receive && completion.is_success();
            echoes += usize::from(completion.operation() == Operation::Send);
            let buffer = completion.into_buffer().expect("every request here takes one");
            // A request goes back in its own buffer, which then becomes a receive again. So do those of a
            // client that has failed. A client that is beyond its share gets no echo.
            let unsent = if is_request && queue.outstanding_sends(client) < SHARE {
                queue
                    .post_send(client, Request::send(buffer), 0)
                    .err()
                    .and_then(|refused| refused.into_parts().1)
            } else {
                Some(buffer)
            };
            if let Some(buffer) = unsent {
                queue.post_receive(receives, buffer, 0).expect("there is a place for each buffer");
            }
        })?;
        // With a core to itself, it could just poll again. This one sleeps: it arms, polls once more, and waits.
        if count == 0 {
            match is_armed {
                false => queue.arm()?,
                true => _ = queue.channel().expect("`new` gives it one").wait(None)?,
            }
            is_armed = !is_armed;
        }
    }
    Ok(())
}

fn connect(domain: &ProtectionDomain, port: &Port, server: &Sender<Hello>) -> Result<QueuePair<Rc, Any>> {
    let client = QueuePair::<Rc>::builder(domain, &CompletionQueue::new(domain.context())?).build()?.erase();
    client.modify(Transition::reset_to_init(port, Access::empty()))?;
    let (answer, answers) = mpsc::channel();
    server.send((client.endpoint()?, answer)).expect("the server is running");
    client.modify(Transition::init_to_rtr(&answers.recv().expect("the server answers")))?;
    client.modify(Transition::rtr_to_rts())?;
    Ok(client)
}

fn main() -> Result<()> {
    let context = Context::open()?;
    let (port, domain) = (context.default_port()?, ProtectionDomain::new(&context)?);
    if context.attributes().max_shared_receive_depth == 0 {
        println!("{} has no shared receive queues", context.name());
        return Ok(());
    }
    let (mut servers, mut clients) = (Vec::new(), Vec::new());
    for _ in 0..THREADS {
        let ((server, hellos), own) = (mpsc::channel(), (domain.clone(), port.clone()));
        servers.push(thread::spawn(move || serve(&own.0, &own.1, hellos)));
        for _ in 0..CLIENTS_EACH {
            clients.push(connect(&domain, &port, &server)?);
        }
    }

    let pool = BufferPool::new(&domain);
    for (number, client) in clients.iter().cycle().take(clients.len() * REQUESTS_EACH).enumerate() {
        let (request, mut done) = (format!("request {number}"), Vec::new());
        client.post_receive(pool.with_capacity(64)?, 0)?;
        client.post_send(Request::send(pool.copy_from(request.as_bytes())?), 0)?;
        while done.len() < 2 {
            client.send_completions().wait(&mut done, None)?;
        }
        for completion in done {
            assert_eq!(&completion.into_result()?.expect("both took one")[..], request.as_bytes());
        }
    }
    servers.into_iter().try_for_each(|server| server.join().expect("it does not panic"))?;
    println!("{THREADS} threads have echoed {} requests", clients.len() * REQUESTS_EACH);
    Ok(())
}

#[test]
fn every_request_is_echoed() -> Result<()> {
    main()
}
