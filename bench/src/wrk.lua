-- POSTs 100 bytes, and checks each echo. Arguments: the Connection header, then the users to take turns.
local body = string.rep(".", 100)
local requests, sent, threads = {}, 0, {}
wrong = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(arguments)
  for index = 2, math.max(2, #arguments) do
    local headers = { Connection = arguments[1], ["X-Remote-User"] = arguments[index] }
    table.insert(requests, wrk.format("POST", nil, headers, body))
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function response(status, _, reply)
  if status ~= 200 or reply ~= body then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    failed = failed + thread:get("wrong")
  end
  print(string.format("[%d, %d, %d, %d, %d, %d]", summary.requests, failed, summary.duration,
    latency:percentile(50), latency:percentile(99), latency.max))
end
