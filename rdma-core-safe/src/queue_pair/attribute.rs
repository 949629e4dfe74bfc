//! Which optional attributes each edge takes, as traits.
//!
//! Each trait is implemented for the `(Transport, From, To)` on which the specification allows its
//! attributes. They bound the methods of [`Transition`](crate::Transition), and you need not name them.

use crate::state::{Init, Reset, Rtr, Rts, Sqd, Sqe};
use crate::transport::{Rc, Uc, Ud};

mod sealed {
    pub trait Edge {}
    impl<T, From, To> Edge for (T, From, To) {}
}

macro_rules! table {
    ($($name:ident $what:literal $message:literal: $($transport:ident $($from:ident > $to:ident),*);*.)*) => {$(
        #[doc = concat!("The edges that take ", $what, ".")]
        #[diagnostic::on_unimplemented(message = $message)]
        pub trait $name: sealed::Edge {}
        $($(
            #[diagnostic::do_not_recommend]
            impl $name for ($transport, $from, $to) {}
        )*)*
    )*};
}

table! {
    TakesPort "a port" "the edge `{Self}` cannot change the port":
        Rc Init > Init, Sqd > Sqd;
        Uc Init > Init;
        Ud Init > Init.
    TakesPartitionKey "a P_Key" "the edge `{Self}` cannot set the P_Key":
        Rc Reset > Init, Init > Init, Init > Rtr, Sqd > Sqd;
        Uc Reset > Init, Init > Init, Init > Rtr, Sqd > Sqd;
        Ud Reset > Init, Init > Init, Init > Rtr, Sqd > Sqd.
    TakesAccess "access rights" "the edge `{Self}` cannot change access rights":
        Rc Init > Init, Init > Rtr, Rtr > Rts, Rts > Rts, Sqd > Sqd, Sqd > Rts;
        Uc Init > Init, Init > Rtr, Rtr > Rts, Rts > Rts, Sqd > Sqd, Sqd > Rts, Sqe > Rts.
    TakesQueueKey "a Q_Key" "the edge `{Self}` cannot change the Q_Key":
        Ud Init > Init, Init > Rtr, Rtr > Rts, Rts > Rts, Sqd > Sqd, Sqd > Rts, Sqe > Rts.
    TakesPath "the primary path" "the edge `{Self}` cannot set the path":
        Rc Init > Rtr, Sqd > Sqd;
        Uc Init > Rtr, Sqd > Sqd.
    TakesMtu "the path MTU" "the edge `{Self}` cannot set the MTU":
        Rc Init > Rtr;
        Uc Init > Rtr.
    TakesAlternatePath "an alternate path" "the edge `{Self}` cannot set an alternate path":
        Rc Init > Rtr, Rtr > Rts, Rts > Rts, Sqd > Sqd, Sqd > Rts;
        Uc Init > Rtr, Rtr > Rts, Rts > Rts, Sqd > Sqd, Sqd > Rts.
    TakesMigration "a migration state" "the edge `{Self}` cannot set the migration state":
        Rc Rtr > Rts, Rts > Rts, Sqd > Sqd, Sqd > Rts;
        Uc Rtr > Rts, Rts > Rts, Sqd > Sqd, Sqd > Rts.
    TakesRnrTimer "the RNR timer" "the edge `{Self}` cannot set the RNR timer":
        Rc Init > Rtr, Rtr > Rts, Rts > Rts, Sqd > Sqd, Sqd > Rts.
    TakesResponderDepth "the responder depth" "the edge `{Self}` cannot set the responder depth":
        Rc Init > Rtr, Sqd > Sqd.
    TakesRetries "the ack timeout, retry counts and initiator depth" "the edge `{Self}` cannot set timeouts, retries or the initiator depth":
        Rc Rtr > Rts, Sqd > Sqd.
}
