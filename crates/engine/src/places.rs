//! Numbered places on the devices, with a count of who holds each.

/// Hands out the lowest free number, so that a device needs memory only for as many as were ever held at once.
pub(crate) struct Places {
    holders: Vec<u32>,
}

impl Places {
    pub fn new(count: usize) -> Self {
        Self { holders: vec![0; count] }
    }

    pub fn take(&mut self) -> Option<u32> {
        self.take_from(0)
    }

    pub fn take_from(&mut self, first: usize) -> Option<u32> {
        let place = first + self.holders[first..].iter().position(|&holders| holders == 0)?;
        self.holders[place] = 1;
        Some(place as u32)
    }

    pub fn share(&mut self, place: u32) {
        self.holders[place as usize] += 1;
    }

    pub fn release(&mut self, place: u32) {
        self.holders[place as usize] -= 1;
    }

    pub fn is_shared(&self, place: u32) -> bool {
        self.holders[place as usize] > 1
    }
}
