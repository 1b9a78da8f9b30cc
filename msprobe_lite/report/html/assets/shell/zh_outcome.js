translations({
  "Rows {first} to {last} of {n}": "第 {first} 至 {last} 行，共 {n} 行",
  "Previous page": "上一页",
  "Next page": "下一页",
});
