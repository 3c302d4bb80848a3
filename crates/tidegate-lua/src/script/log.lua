--#if logs
-- The sliding log, stored as "L", then blocked_until and each entry's leaving time, in 16 digits
-- each. Its state has the newest entry's time as `spent_at`, and a table as `first`:
--
--   key      the key's name
--   text     the stored value, or only its start if the log is long
--   size     the length of the whole stored value
--   added    the entries that this run has added
--   count    the number of entries, stored and added
--   dropped  how many of the oldest no longer belong to the log
--   front    the leaving time of the oldest that does, or 0
--   blocked  whether the stored value has a penalty
--
-- A charge on a long log reads both ends and appends. The entries that have left stay in front
-- until there are enough of them to be worth a rewrite.

local DIGITS, HEADER, UNBLOCKED = 16, 17, 'L0000000000000000'
local find, try_call = string.find, redis.pcall

-- The time that ends at `last` in `text`. What is not a time reads as 0.
local function time_at(text, last)
  local time = tonumber(sub(text, last - DIGITS + 1, last))
  return time and time > 0 and time < MAX_TIME and time % 1 == 0 and time or 0
end

-- The leaving time of an entry, counting from 0.
local function entry(log, index)
  local last = HEADER + (index + 1) * DIGITS
  if last > log.size then return time_at(log.added, last - log.size) end
  if last <= #log.text then return time_at(log.text, last) end
  return time_at(call('GETRANGE', log.key, format('%d', last - DIGITS), format('%d', last - 1)), DIGITS)
end

-- The index of the first entry that leaves after `time`, and its leaving time or 0.
local function first_after(log, time)
  if log.front > time then return log.dropped, log.front end
  local low, high, found, last_read = log.dropped, log.count, 0, (#log.text - HEADER) / DIGITS - 1
  -- Usually only the oldest entry has left. The next try keeps the search within what was read.
  local index = low + 1 < high and low + 1 or low
  while low < high do
    local leaves = entry(log, index)
    if leaves > time then high, found = index, leaves else low = index + 1 end
    index = low <= last_read and last_read < high and last_read or (low + high - (low + high) % 2) / 2
  end
  return low, found
end

-- The text of the entries from `index` on, as its stored part and its added part.
local function entries_from(log, index)
  local offset = HEADER + index * DIGITS
  if offset >= log.size then return '', sub(log.added, offset - log.size + 1) end
  if #log.text == log.size then return sub(log.text, offset + 1), log.added end
  return call('GETRANGE', log.key, format('%d', offset), '-1'), log.added
end

-- The state of a stored log, in the table `log` if there is one.
local function new_state(log, key, text, size, blocked)
  local count = (size - HEADER) / DIGITS
  log = log or { key = '', text = '', size = 0, added = '', count = 0, dropped = 0, front = 0, blocked = false }
  local front = count > 0 and time_at(text, HEADER + DIGITS) or 0
  log.key, log.text, log.size, log.added, log.count, log.dropped, log.front, log.blocked =
    key, text, size, '', count, 0, front, blocked
  return count <= 1 and front or #text == size and time_at(text, size) or entry(log, count - 1), log, 0
end

-- The state of a new log with these entries.
local function replaced(log, older, newer)
  local text = UNBLOCKED .. older .. newer
  return new_state(nil, log.key, text, #text, false)
end

local function log_step(ask, cost, now, commit, newest, log)
  if cost < 0 then
    if ask.stamp <= now then return true end
    local from = first_after(log, ask.stamp - 1)
    local to = math.min(from - cost, (first_after(log, ask.stamp)))
    if to <= from then return true end
    local stored, added = entries_from(log, log.dropped)
    local text = stored .. added
    from, to = (from - log.dropped) * DIGITS, (to - log.dropped) * DIGITS
    return true, replaced(log, sub(text, 1, from), sub(text, to + 1))
  end

  local count, oldest, front = log.count, log.dropped, log.front
  if front <= now then oldest, front = first_after(log, now) end
  local fits = count - oldest + cost <= ask.capacity
  if not (commit and (fits or commit == 'always')) then return fits end
  local MAX_LOG, leaves = 10000, now + ask.window
  if leaves < newest then leaves = newest end
  if leaves ~= ask.leaves then ask.leaves, ask.entry = leaves, format('%016d', leaves) end
  if cost > MAX_LOG then cost = MAX_LOG end
  log.added = log.added .. (cost == 1 and ask.entry or string.rep(ask.entry, cost))
  log.count, log.dropped, log.front = count + cost, oldest, front > 0 and front or leaves
  if commit == 'fitting' then return fits, leaves, log, 0 end
  return fits, replaced(log, entries_from(log, math.max(oldest, log.count - MAX_LOG)))
end

-- What was read of the key's value or `false`, the end of its penalty, and its state; or only `false`
-- for a value that is not ours. `text` is the value, unless the log may be long and is yet to be read.
local function read_log(key, may_be_long, text, spare)
  local size
  if may_be_long then
    local START_LENGTH, LAST_OF_START = 2065, '2064' -- The header and 128 entries.
    text = try_call('GETRANGE', key, '0', LAST_OF_START)
    if text == '' then
      text = false
    elseif text.err then -- The key holds another type, or this user may not read parts.
      text = call('MGET', key)[1]
    elseif #text == START_LENGTH then
      size = call('STRLEN', key)
    end
  end
  if not text then return false, 0, new_state(spare, key, UNBLOCKED, HEADER, false) end
  size = size or #text
  local blocked_until = sub(text, 1, HEADER) == UNBLOCKED and 0
    or tonumber(match(text, '^L(%d%d%d%d%d%d%d%d%d%d%d%d%d%d%d%d)') or '')
  if not blocked_until or blocked_until > MAX_TIME or size % DIGITS ~= 1 then return false end
  if find(text, ',', 1, true) then return false end -- It would break the reply's list.
  return text, blocked_until, new_state(spare, key, text, size, blocked_until > 0)
end

-- The state with every entry leaving `span` earlier.
local function shift_log(log, span)
  local shifted, _, whole = {}, replaced(log, entries_from(log, 0))
  for index = 1, log.count do
    shifted[index] = format('%016d', math.max(0, entry(whole, index - 1) - span))
  end
  return replaced(log, table.concat(shifted), '')
end

-- A `LogSummary` and the end of the penalty.
local function summarize_log(ask, newest, log, blocked_until)
  local oldest, frees_at = first_after(log, ask.now)
  local used, limit = log.count - oldest, ask.capacity
  if used == 0 then newest = 0 end
  if used + ask.cost <= limit and blocked_until == 0 then
    return format('%d %d %d', used, frees_at, newest)
  end
  if used > limit then frees_at = entry(log, log.count - limit) end
  local blocking = log.count + math.min(ask.cost, limit) - limit - 1
  local fits_at = blocking >= oldest and entry(log, blocking) or 0
  return format('%d %d %d %d %d', used, frees_at, newest, fits_at, blocked_until)
end

-- The text to write, and whether it is to be appended.
local function log_to_write(log, blocked_until)
  local MOST_LEFT_IN_FRONT, keeps_header = 64, blocked_until == 0 and not log.blocked
  if keeps_header and #log.text < log.size and log.dropped < MOST_LEFT_IN_FRONT then return log.added, true end
  if keeps_header and log.dropped == 0 then return log.text .. log.added end
  local header = blocked_until == 0 and UNBLOCKED or format('L%016d', blocked_until)
  local stored, added = entries_from(log, log.dropped)
  return header .. stored .. added
end
--#end
