//! First-in, first-out lists from which any entry can be taken in constant time.

use slab::Slab;

/// The entries of many lists. They share it, so that an idle list costs no memory.
pub(crate) struct Lists<T> {
    nodes: Slab<Node<T>>,
    last_serial: u64,
}

struct Node<T> {
    value: T,
    serial: u64,
    previous: Option<usize>,
    next: Option<usize>,
}

/// One list, whose entries are in a [`Lists`].
#[derive(Default)]
pub(crate) struct List {
    first: Option<usize>,
    last: Option<usize>,
}

/// Where an entry is. Once that has been taken, it names nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    key: usize,
    serial: u64,
}

/// A future's place among those that sleep, if it has ever had one. It lapses when the future is woken.
#[derive(Debug, Default)]
pub(crate) struct Ticket(pub(crate) Option<Position>);

impl Ticket {
    #[inline]
    pub(crate) fn is_used(&self) -> bool {
        self.0.is_some()
    }
}

impl List {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.first.is_none()
    }
}

impl<T> Default for Lists<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), last_serial: 0 }
    }
}

impl<T> Lists<T> {
    /// The entries of all lists together.
    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn push_back(&mut self, list: &mut List, value: T) -> Position {
        self.last_serial += 1;
        let key = self.nodes.insert(Node { value, serial: self.last_serial, previous: None, next: None });
        self.link(list, key);
        Position { key, serial: self.last_serial }
    }

    pub(crate) fn get(&self, position: Position) -> Option<&T> {
        self.nodes.get(position.key).filter(|node| node.serial == position.serial).map(|node| &node.value)
    }

    #[inline]
    pub(crate) fn front(&self, list: &List) -> Option<&T> {
        list.first.map(|key| &self.nodes[key].value)
    }

    pub(crate) fn front_mut(&mut self, list: &List) -> Option<&mut T> {
        list.first.map(|key| &mut self.nodes[key].value)
    }

    #[inline]
    pub(crate) fn pop_front(&mut self, list: &mut List) -> Option<T> {
        let key = list.first?;
        self.unlink(list, key);
        Some(self.nodes.remove(key).value)
    }

    /// Takes the entry, if it is still there. It must have been put in `list`.
    pub(crate) fn remove(&mut self, list: &mut List, position: Position) -> Option<T> {
        self.get(position)?;
        self.unlink(list, position.key);
        Some(self.nodes.remove(position.key).value)
    }

    /// Takes a ticket's entry out of `list` if it is still there, and gives the ticket `value` at the back.
    #[inline]
    #[must_use]
    pub(crate) fn replace(&mut self, list: &mut List, ticket: &mut Ticket, value: Option<T>) -> Option<T> {
        let old = ticket.0.and_then(|position| self.remove(list, position));
        ticket.0 = value.map(|value| self.push_back(list, value));
        old
    }

    /// Takes entries from the front, for as long as it is iterated.
    #[inline]
    pub(crate) fn drain(&mut self, list: &mut List) -> impl Iterator<Item = T> {
        std::iter::from_fn(move || self.pop_front(list))
    }

    /// Frees the room of entries that have been taken. Their positions stay stale.
    pub(crate) fn shrink(&mut self) {
        self.nodes.shrink_to_fit();
    }

    /// Moves the first entry to the back. It keeps its [`Position`].
    pub(crate) fn rotate(&mut self, list: &mut List) {
        if let Some(key) = list.first {
            self.unlink(list, key);
            self.link(list, key);
        }
    }

    fn link(&mut self, list: &mut List, key: usize) {
        (self.nodes[key].previous, self.nodes[key].next) = (list.last, None);
        *list.last.replace(key).map_or(&mut list.first, |last| &mut self.nodes[last].next) = Some(key);
    }

    fn unlink(&mut self, list: &mut List, key: usize) {
        let Node { previous, next, .. } = self.nodes[key];
        *previous.map_or(&mut list.first, |previous| &mut self.nodes[previous].next) = next;
        *next.map_or(&mut list.last, |next| &mut self.nodes[next].previous) = previous;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_keeps_its_order_and_a_stale_position_names_nothing() {
        let (mut lists, mut list, mut other) = (Lists::default(), List::default(), List::default());
        let [a, b, _, d] = ['a', 'b', 'c', 'd'].map(|letter| lists.push_back(&mut list, letter));
        assert_eq!(lists.remove(&mut list, b), Some('b'));
        lists.push_back(&mut other, 'x');
        assert_eq!(lists.remove(&mut list, b), None);
        lists.rotate(&mut list);
        assert_eq!((lists.remove(&mut list, d), lists.get(a)), (Some('d'), Some(&'a')));
        assert_eq!(String::from_iter(std::iter::from_fn(|| lists.pop_front(&mut list))), "ca");
        assert!(list.is_empty() && lists.len() == 1);
    }
}
