//! Reads a query's tables as plain slices, for passes that look up many entities.
//!
//! `Query::get` finds each component's column again for every entity, which costs more than a
//! tiny kernel does. Here the columns are found once a pass. Entities are spawned in order, so a
//! row is usually the entity's index less a constant. That guess is always checked, and if a
//! user's component has moved the entity, the world is asked where it is.

use bevy_ecs::change_detection::{ContiguousMut, Tick};
use bevy_ecs::entity::Entities;
use bevy_ecs::prelude::*;
use bevy_ecs::query::{ContiguousQueryData, QueryData};
use bevy_ecs::system::SystemParam;
use smallvec::SmallVec;
use stepwell_components::Result;

use crate::runtime::missing;

/// The columns of one table: a slice, a mutable one, or a tuple of those.
pub(crate) trait Columns {
    type Row<'a>
    where
        Self: 'a;
    type RowMut<'a>
    where
        Self: 'a;

    fn row(&self, row: usize) -> Self::Row<'_>;

    fn row_mut(&mut self, row: usize) -> Self::RowMut<'_>;
}

impl<T> Columns for &[T] {
    type Row<'a>
        = &'a T
    where
        Self: 'a;
    type RowMut<'a>
        = &'a T
    where
        Self: 'a;

    #[inline(always)]
    fn row(&self, row: usize) -> &T {
        &self[row]
    }

    #[inline(always)]
    fn row_mut(&mut self, row: usize) -> &T {
        &self[row]
    }
}

impl<'w, T> Columns for ContiguousMut<'w, T> {
    type Row<'a>
        = &'a T
    where
        Self: 'a;
    type RowMut<'a>
        = Cell<'a, 'w, T>
    where
        Self: 'a;

    #[inline(always)]
    fn row(&self, row: usize) -> &T {
        &self[row]
    }

    #[inline(always)]
    fn row_mut(&mut self, row: usize) -> Cell<'_, 'w, T> {
        Cell { column: self, row }
    }
}

macro_rules! tuple_columns {
    ($($column:ident $index:tt),+) => {
        impl<$($column: Columns),+> Columns for ($($column,)+) {
            type Row<'a> = ($($column::Row<'a>,)+) where Self: 'a;
            type RowMut<'a> = ($($column::RowMut<'a>,)+) where Self: 'a;

            #[inline(always)]
            fn row(&self, row: usize) -> Self::Row<'_> {
                ($(self.$index.row(row),)+)
            }

            #[inline(always)]
            fn row_mut(&mut self, row: usize) -> Self::RowMut<'_> {
                ($(self.$index.row_mut(row),)+)
            }
        }
    };
}

tuple_columns!(A 0, B 1);
tuple_columns!(A 0, B 1, C 2);
tuple_columns!(A 0, B 1, C 2, D 3);
tuple_columns!(A 0, B 1, C 2, D 3, E 4);
tuple_columns!(A 0, B 1, C 2, D 3, E 4, F 5, G 6);

/// One writable component. Writing it keeps Bevy's change detection true.
pub(crate) struct Cell<'a, 'w, T> {
    column: &'a mut ContiguousMut<'w, T>,
    row: usize,
}

impl<T> Cell<'_, '_, T> {
    #[inline(always)]
    pub(crate) fn get(&self) -> &T {
        &self.column[self.row]
    }

    /// The component, which counts as changed.
    #[inline(always)]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.mark();
        &mut self.column.bypass_change_detection()[self.row]
    }

    /// Calls `update`, which returns whether it changed the component. Returns that.
    #[inline(always)]
    pub(crate) fn update(&mut self, update: impl FnOnce(&mut T) -> bool) -> bool {
        let changed = update(&mut self.column.bypass_change_detection()[self.row]);
        if changed {
            self.mark();
        }
        changed
    }

    /// Sets the component, and returns whether that changed it.
    #[inline(always)]
    pub(crate) fn set(&mut self, value: T) -> bool
    where
        T: PartialEq,
    {
        self.update(|own| {
            *own != value && {
                *own = value;
                true
            }
        })
    }

    #[inline(always)]
    fn mark(&mut self) {
        let now: Tick = self.column.this_run_tick();
        self.column.changed_ticks_slice_mut()[self.row] = now;
    }
}

/// Which entities are in a table.
#[derive(Clone, Copy)]
pub(crate) struct Members<'a> {
    entities: &'a [Entity],
    /// The index that the entity in row 0 would have if they were consecutive.
    first_index: u32,
}

impl<'a> Members<'a> {
    #[inline]
    pub(crate) fn new(entities: &'a [Entity]) -> Self {
        // Rows move at a table's ends first.
        let middle = entities.len() / 2;
        let first_index =
            entities.get(middle).map_or(0, |entity| entity.index_u32().wrapping_sub(middle as u32));
        Self { entities, first_index }
    }

    /// The row of `entity`, if it is where it was spawned.
    #[inline(always)]
    pub(crate) fn guess(&self, entity: Entity) -> Option<usize> {
        self.holds(entity.index_u32().wrapping_sub(self.first_index) as usize, entity)
    }

    #[inline(always)]
    fn holds(&self, row: usize, entity: Entity) -> Option<usize> {
        (self.entities.get(row) == Some(&entity)).then_some(row)
    }
}

/// A query, to be read as [`Rows`].
#[derive(SystemParam)]
pub(crate) struct Tables<'w, 's, D: QueryData + 'static> {
    query: Query<'w, 's, (Entity, D)>,
    entities: &'w Entities,
}

impl<'s, D: ContiguousQueryData> Tables<'_, 's, D> {
    pub(crate) fn rows(&mut self) -> Result<Rows<'_, D::Contiguous<'_, 's>>> {
        let tables = self.query.contiguous_iter_mut().map_err(|_| missing())?;
        let tables = tables.map(|(entities, columns)| (Members::new(entities), columns));
        Ok(Rows { tables: tables.collect(), entities: self.entities })
    }
}

/// The tables of a query, for the length of one pass.
pub(crate) struct Rows<'a, C> {
    tables: SmallVec<(Members<'a>, C), 4>,
    entities: &'a Entities,
}

impl<C: Columns> Rows<'_, C> {
    #[inline(always)]
    pub(crate) fn get(&self, entity: Entity) -> Result<C::Row<'_>> {
        let (table, row) = self.locate(entity)?;
        Ok(self.tables[table].1.row(row))
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, entity: Entity) -> Result<C::RowMut<'_>> {
        let (table, row) = self.locate(entity)?;
        Ok(self.tables[table].1.row_mut(row))
    }

    #[inline(always)]
    fn locate(&self, entity: Entity) -> Result<(usize, usize)> {
        for (table, (members, _)) in self.tables.iter().enumerate() {
            if let Some(row) = members.guess(entity) {
                return Ok((table, row));
            }
        }
        self.ask_the_world(entity).ok_or_else(missing)
    }

    #[inline(never)]
    fn ask_the_world(&self, entity: Entity) -> Option<(usize, usize)> {
        let row = self.entities.get_spawned(entity).ok()?.table_row.index();
        self.tables
            .iter()
            .position(|(members, _)| members.holds(row, entity).is_some())
            .map(|table| (table, row))
    }
}
